site_name: Shoal
site_dir: build/manual
strict: true

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/data-parallel.md
      - how-to/ordinary-loop.md
      - how-to/gradient-accumulation.md
      - how-to/data.md
      - how-to/mixed-precision.md
      - how-to/kernels.md
      - how-to/optimizers.md
      - how-to/initial-weights.md
      - how-to/checkpoints.md
      - how-to/convert-checkpoints.md
      - how-to/deterministic.md
      - how-to/launch.md
      - how-to/multi-node.md
      - how-to/survive.md
      - how-to/accelerators.md
      - how-to/zero.md
      - how-to/hybrid-sharding.md
      - how-to/slow-links.md
      - how-to/plan.md
      - how-to/out-of-memory.md
      - how-to/quantize.md
      - how-to/long-sequences.md
      - how-to/model-parallel.md
      - how-to/pipeline.md
      - how-to/compile.md
      - how-to/generate.md
      - how-to/fine-tune.md
      - how-to/training-data.md
      - how-to/objectives.md
      - how-to/collectives.md
      - how-to/profile.md
      - how-to/check-a-cluster.md
      - how-to/macos.md
  - Coming from:
      - adopt.md
      - translation.md
      - deepspeed.md
      - hugging-face.md
  - Reference:
      - reference/api.md
      - reference/engine.md
      - reference/errors.md
      - reference/examples.md
      - checkpoint-format.md
      - glossary.md
  - Internals:
      - architecture.md
      - benchmarks.md
      - releasing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from elsewhere.

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "!^degrees$", "!^pipeline_stages$", "!^needs_collectives$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
