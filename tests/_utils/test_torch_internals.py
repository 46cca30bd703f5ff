"""Each private name of torch does what Shoal takes it to do. `make test-torch-range` runs these."""

import ast
import copy
import re
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional as F
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from shoal._utils import torch_internals as internals
from tests.support import ROOT, groups, ranks

SOURCE = ROOT / "src/shoal"


def test_versions_and_views():
    base = torch.zeros(4)
    before, view = internals.version(base), base[1:]
    view.add_(1)
    assert internals.version(base) == before + 1
    assert internals.view_base(view) is base and internals.view_base(base) is None


def test_a_callback_runs_before_the_calls_to_a_backend():
    def run(rank):
        gloo, seen = dist.new_group(backend="gloo"), []
        registration = internals.before_c10d_operators(
            lambda sends: seen.append((sends, total.item()))
        )
        dist.all_reduce(total := torch.ones(1), group=gloo)
        dist.send(total, 0, gloo) if rank else dist.recv(total, 1, gloo)
        assert functional.all_reduce(total, "sum", gloo) == 4 and registration
        return seen

    assert groups.run(run, 2) == [[(False, 1), (True, 2), (False, 2)]] * 2


def test_the_names_of_groups_begin_again():
    def run(rank):
        internals.forget_group_names()
        return dist.distributed_c10d._process_group_name([0], use_hashed_name=False)

    assert groups.run(run, 1) == ["0"]


def test_autograd_numbers_its_nodes():
    first = internals.next_sequence_number()
    result = torch.ones(1, requires_grad=True) * 2
    assert first == internals.sequence_number(result.grad_fn) < internals.next_sequence_number()


def test_an_instance_can_replace_its_call_with_the_hooks():
    (layer := nn.Identity()).register_forward_hook(lambda *_: 1 / 0)
    vars(layer)[internals.CALL_WITH_HOOKS] = lambda x: -x
    assert layer(2) == internals.call_with_hooks(layer, 2) == -2


def test_storages():
    tensor = torch.zeros(4)
    assert internals.has_storage(tensor) and not internals.has_storage(tensor.to_sparse())
    assert not internals.has_other_references(tensor)
    view = tensor[1:]
    assert internals.has_other_references(tensor)
    addresses = list(map(internals.storage_address, (tensor, view, tensor.clone())))
    assert addresses[0] == addresses[1] != addresses[2]


def test_which_data_can_be_assigned():
    assert internals.can_assign_data(torch.ones(1), torch.ones(2).half())
    assert not internals.can_assign_data(torch.ones(1), torch.ones(1).to_sparse())


def test_plain_values():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(internals.has_plain_values(grad)))
    x.sgn().sum().backward()
    assert seen == [False] and internals.has_plain_values(x)


def test_sparse_tensors_keep_their_repeats():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert internals.uncoalesced_indices(sparse).tolist() == [[1, 1]]
    assert internals.uncoalesced_values(sparse).tolist() == [2, 3]


def test_subclasses():
    class Hollow(torch.Tensor):
        __torch_function__ = internals.disabled_torch_function
        __torch_dispatch__ = classmethod(lambda *_, **__: torch.tensor(7))

    class Loud(torch.Tensor):
        __torch_function__ = classmethod(lambda *_, **__: "heard")

    hollow, loud = internals.make_wrapper_subclass(Hollow, (2, 3)), torch.ones(2).as_subclass(Loud)
    assert hollow.shape == (2, 3) and hollow.sum() == 7 and loud.numel() == "heard"
    with internals.without_subclasses():
        assert loud.numel() == 2


def test_lists_and_trees_of_tensors():
    tensors = [torch.zeros(1), torch.zeros(2)]
    internals.foreach_copy_(tensors, [torch.ones(1), torch.ones(2)])
    internals.foreach_mul_(tensors, 3)
    tree = internals.tree_map_only(torch.Tensor, lambda x: x.sum().item(), {"a": tensors, "b": 1})
    assert internals.tree_leaves(internals.tree_map(str, tree)) == ["3.0", "6.0", "1"]


def test_a_modules_own_tables():
    module = nn.Sequential(norm := nn.BatchNorm1d(2))
    norm.register_buffer("cache", None, persistent=False)
    assert internals.own_children(module) == {"0": norm} and not internals.own_parameters(module)
    assert internals.own_parameters(norm)["weight"] is norm.weight
    assert internals.own_buffers(norm)["cache"] is None
    assert internals.non_persistent_buffers(norm) == {"cache"}
    assert isinstance(norm, internals.BatchNorm) and isinstance(norm, internals.NormBase)
    assert not issubclass(nn.InstanceNorm1d, internals.BatchNorm)
    assert issubclass(nn.InstanceNorm1d, internals.NormBase)


def test_names_that_are_looked_up_as_text():
    layer, calls = nn.Embedding(2, 2), []
    assert type(layer(torch.tensor([0])).grad_fn).__name__ == internals.EMBEDDING_NODE
    assert getattr(torch, internals.SHALLOW_COPY_CHECK)(layer.weight, torch.ones(1))
    assert getattr(torch.compile(layer), internals.COMPILED_CHILD) is layer
    assert getattr(checkpoint_wrapper(layer), internals.CHECKPOINTED_CHILD) is layer
    setattr(layer, internals.SAVE_TO_STATE_DICT, lambda *_: calls.append("saved"))
    assert not layer.state_dict() and calls == ["saved"]
    optimizer = torch.optim.SGD(layer.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    assert getattr(optimizer, internals.STEPPED_FLAG)


def test_an_optimizers_hooks():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    kinds = "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"
    for kind, table in zip(kinds, internals.STATE_DICT_HOOKS, strict=True):
        getattr(optimizer, f"register_{kind}_hook")(print)
        assert list(getattr(optimizer, table).values()) == [print]
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    with register_optimizer_step_pre_hook(any), register_optimizer_step_post_hook(all):
        before, after = (
            [hook for table in tables for hook in table.values()]
            for tables in internals.step_hooks(optimizer)
        )
    assert (before[-2:], after[0], after[-1]) == ([any, min], max, all)


def test_what_scalers_schedulers_and_ddp_look_for():
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters(), fused=True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert getattr(optimizer, internals.UNSCALES_ITSELF)
    assert getattr(optimizer.step, internals.TRACKED_STEP)
    gradient, found = torch.tensor([2, torch.inf]), torch.zeros(1)
    internals.UNSCALE_GRADIENTS([gradient], found, torch.tensor(0.5))
    assert gradient[0] == found == 1
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert getattr(layer, internals.DDP_IGNORED) == ["bias"]


def test_inside_state_dicts():
    class Watching(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.detach:
                seen.append(internals.is_saving_state_dict())
            return super().__torch_function__(function, types, args, kwargs)

    layer, seen = nn.Linear(1, 1, bias=False), []
    layer.weight.__class__ = Watching
    layer.weight.detach()
    state = layer.state_dict()
    layer = nn.Linear(1, 1, bias=False)
    layer.register_load_state_dict_pre_hook(lambda *call: seen.append(call[3][internals.ASSIGNS]))
    layer.load_state_dict(state, assign=True)
    assert seen == [False, True, True]


def test_intercepted_calls():
    def intercept(rank):
        backward, clip, seen = torch.autograd.backward, nn.utils.clip_grad_norm_, []
        internals.intercept_backward(lambda run, roots, gradients, _: run((3 * gradients[0],)))
        internals.intercept_clipping(clip, lambda original, *args: seen.append(original(*args)))
        backward((weight := nn.Parameter(torch.ones(()))) * 2)
        clip([weight], 100)
        dist.init_process_group("gloo", timeout=timedelta(seconds=70))
        timeout = internals.group_timeout(dist.group.WORLD, torch.device("cpu"))
        return seen[0].item(), torch.autograd.grad(weight * 2, weight)[0].item(), timeout

    assert ranks.run(intercept, 1) == [(6, 2, 70)]


def test_a_parameters_hooks_outlast_a_swap():
    parameter, seen = nn.Parameter(torch.empty(2, device="meta")), []
    assert not internals.gradient_hooks(parameter)
    parameter.register_hook(lambda _: seen.append(internals.in_backward()))
    internals.swap_keeping_hooks(parameter, nn.Parameter(torch.ones(2)))
    parameter.sum().backward()
    assert seen == [True] and not internals.in_backward() and internals.gradient_hooks(parameter)
    assert not internals.post_accumulate_hooks(parameter)
    parameter.register_post_accumulate_grad_hook(print)
    assert internals.post_accumulate_hooks(parameter)


def test_an_rnns_weights_can_be_swapped():
    rnn = nn.GRU(2, 2, device="meta")
    internals.drop_weak_references(rnn)
    for parameter in rnn.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros(parameter.shape)))
    assert rnn(torch.ones(1, 2))[0].tolist() == [[0, 0]]


def test_what_nodes_have_saved():
    values, labels = torch.ones(3, 2, requires_grad=True), torch.tensor([1, 0, 1])
    loss, mean = F.nll_loss(values, labels, ignore_index=0).grad_fn, values.mean(0).grad_fn
    lookup = F.embedding(labels, values, padding_idx=2).grad_fn
    expected = {
        loss: {"total_weight": 2, "ignore_index": 0, "reduction": 1, "target": labels},
        mean: {"self_sym_sizes": (3, 2), "dim": (0,)},
        lookup: {"indices": labels, "padding_idx": 2, "scale_grad_by_freq": False},
        (values / labels[0]).grad_fn: {"other": 1},
        (labels[0] * values).grad_fn: {"self": 1},
    }
    for node, fields in expected.items():
        for name, value in fields.items():
            assert torch.equal(*map(torch.as_tensor, (internals.saved(node, name), value))), name
    packed = internals.saved_packed(lookup, "indices")
    assert packed.data.equal(labels) and packed.unpack_hook is None
    assert internals.saved(mean, "target", None) is internals.saved_packed(mean, "target") is None
    assert [each.shape for each in internals.gradient_metadata(mean)] == [[2]]


def test_custom_functions():
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            context.save_for_backward(values)
            return values.clone()

    copied = Copy.apply(values := torch.ones(2, requires_grad=True))
    assert internals.custom_function(copied.grad_fn) is Copy
    assert internals.custom_function(values.sum().grad_fn) is None
    assert internals.saved_packed(copied.grad_fn, "tensors")[0].data.equal(values)


def test_saved_tensor_hooks():
    hooks, values = (lambda _: 5.0, torch.tensor), torch.ones((), requires_grad=True)
    assert internals.saved_hooks_are_enabled() and internals.top_saved_hooks(True) is None
    internals.push_saved_hooks(*hooks)
    try:
        assert internals.top_saved_hooks(True) == hooks
        result = values.exp()
    finally:
        internals.pop_saved_hooks()
    assert torch.autograd.grad(result, values)[0] == 5
    assert torch.func.grad(lambda x: x * internals.saved_hooks_are_enabled())(torch.ones(())) == 0


def test_activation_checkpointing_shows_in_each_pass_that_saves():
    def function(x):
        seen.extend([internals.is_checkpointing()] * torch.is_grad_enabled())
        return x.exp()

    seen, values = [], torch.ones((), requires_grad=True)
    for reentrant in (False, True):
        checkpoint(function, values, use_reentrant=reentrant).backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        function(values)
    assert seen == [True, True, True, False] and not internals.is_checkpointing()


def test_dispatch_modes_and_operators():
    seen = []

    class Noting(internals.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert isinstance(operation, internals.OpOverload)
            seen.append((operation.overloadpacket, internals.is_mutating(operation)))
            return operation(*args, **(kwargs or {}))

    values = torch.ones(1, 1, 4, 8, requires_grad=True)
    with Noting():
        with torch.inference_mode(), internals.outside_modes():
            hidden = values * 2
        assert not seen and not hidden.is_inference() and not hidden.requires_grad
        hidden.add_(1)
        F.scaled_dot_product_attention(values, values, values).sum().backward()
    assert seen[0] == (torch.ops.aten.add_, True)
    assert {(internals.CPU_ATTENTION, False), (internals.CPU_ATTENTION_BACKWARD, False)} < {*seen}
    assert "offs" in str(internals.GROUPED_MM.default._schema)


def test_dynamo():
    graphs, at_work, state = [], [], {}

    def backend(graph, examples):
        graphs.append(graph)
        return internals.find_backend("eager")(graph, examples)

    def note(context):
        value = context.get_local("x").as_proxy().node.meta["example_value"]
        at_work.append(internals.is_dynamo_at_work() and internals.version(value) == 0)

    def remember(x):
        internals.comptime(note)
        internals.allowing_side_effects(state.update, {"was_called": True})
        return x.sin()

    @internals.never_compiled
    def outer(x):
        inner = lambda x: checkpoint(remember, x, use_reentrant=False)  # noqa: E731
        return torch.compile(inner, backend=backend, fullgraph=True)(x.cos())

    with internals.dynamo_settings({"recompile_limit": 3}):
        assert torch._dynamo.config.recompile_limit == 3
        torch.compile(outer, backend=backend)(torch.ones(2))
    assert len(graphs) == 1 and all(at_work) and at_work and state
    assert not internals.is_dynamo_at_work()


def test_the_compilers_settings():
    with (
        internals.shape_settings({"use_duck_shape": False}),
        internals.aot_autograd_settings({"force_non_lazy_backward_lowering": True}),
        internals.inductor_settings({"cpp.threads": 1}),
    ):
        assert torch._inductor.config.cpp.threads == 1


def test_a_modules_compiled_call():
    layer = nn.Identity()
    layer.register_forward_hook(lambda *_: "hooked")
    setattr(layer, internals.COMPILED_CALL, lambda x: "replaced")
    assert (layer(1), internals.call_with_hooks(layer, 1)) == ("replaced", "hooked")
    assert copy.deepcopy(layer)(1) == "hooked"


def test_an_operator_with_an_effect_is_not_dropped():
    calls = []
    schema = "(Tensor x) -> ()"
    operator = torch.library.custom_op("tests::note", calls.append, mutates_args=(), schema=schema)
    operator.register_fake(lambda x: None)
    operator.register_effect(internals.ORDERED_EFFECT)
    torch.compile(lambda x: (operator(x), x + 1)[1], backend="aot_eager")(torch.ones(1))
    assert len(calls) == 1


def test_which_nodes_a_backward_call_runs():
    first, second = (torch.ones((), requires_grad=True) for _ in range(2))
    product, seen = first * second, []
    node = torch.autograd.graph.get_gradient_edge(second).node
    product.register_hook(lambda _: seen.append(internals.will_execute(node)))
    torch.autograd.grad(product, first, retain_graph=True)
    product.backward()
    assert seen == [False, True]


def test_the_profiler():
    with torch.profiler.profile() as profile, internals.RecordFunction("ours", [torch.ones(1)]):
        assert internals.is_profiling() and vars(torch.autograd.profiler)[internals.PROFILER_FLAG]
    assert "ours" in {event.name for event in profile.events()} and not internals.is_profiling()


def test_modes_and_profilers_observe_the_dispatcher():
    for observer in (FlopCounterMode(display=False), torch.profiler.profile()):
        assert not internals.is_dispatch_observed()
        with observer:
            assert internals.is_dispatch_observed()


def test_process_groups():
    def use(rank):
        options = internals.loopback_gloo_options(timedelta(seconds=9))
        internals.set_backend_timeout(options, timedelta(seconds=7))
        gloo = dist.ProcessGroupGloo(store := dist.HashStore(), 0, 1, options)
        group = dist.ProcessGroup(store, 0, 1)
        internals.register_backend(group, "cpu", group.BackendType.GLOO, gloo)
        assert group.allreduce([torch.ones(1)], internals.c10d.AllreduceOptions()).wait()
        assert (group.name(), gloo.options._timeout.seconds) == ("gloo", 7)
        pending = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
        total = internals.wait_if_async(pending)
        assert type(pending) is not type(total) is torch.Tensor
        assert internals.wait_if_async(total) is total
        create, is_extended = internals.backend_plugin("shoal")
        assert create.__module__.endswith("process_group") and is_extended
        library, group = internals.cuda_symmetric_memory(), dist.new_group()
        for _ in range(2):
            name = internals.register_group("other", group)
        assert functional.all_reduce(torch.ones(1), "sum", name).item() == 2
        return total.item(), callable(library.empty) and callable(library.rendezvous)

    assert groups.run(use, 2) == [(2, True)] * 2


def test_a_message_knows_its_batch():
    def use(rank):
        seen, group = [], dist.group.WORLD
        group.send = lambda *_: seen.append(internals.enclosing_message_batch())
        dist.batch_isend_irecv(batch := [dist.P2POp(dist.isend, torch.ones(1), 1 - rank)])
        dist.isend(torch.ones(1), 1 - rank)
        assert seen[0] is batch and seen[1] is None

    groups.run(use, 2)


def test_transforms_are_noticed():
    seen = [internals.is_transforming()]
    torch.vmap(lambda x: (seen.append(internals.is_transforming()), x)[1])(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.is_transforming())
    assert seen == [False, True, True]


def test_batched_gradients():
    x, seen = torch.ones(4, requires_grad=True), []
    y = 2 * x.view(2, 2)
    y.register_hook(lambda grad: seen.append(internals.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(3, 2, 2), is_grads_batched=True, retain_graph=True)
    torch.autograd.grad(y, x, torch.ones(2, 2))
    assert seen == [True, False]


def test_a_modules_hooks_include_the_global_ones():
    module = nn.Identity()
    assert not internals.module_hooks(module)
    with (
        module.register_forward_pre_hook(min),
        module.register_full_backward_hook(max),
        nn.modules.module.register_module_forward_hook(abs),
    ):
        assert internals.module_hooks(module) == [min, max, abs]


def test_modes_can_be_suspended():
    class Outer(internals.TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError

    with Outer(), internals.without_dispatch_modes():
        assert torch.ones(1) == 1
    with torch.device("meta"), internals.without_torch_functions():
        assert torch.ones(1).is_cpu
    arguments = internals.schema_arguments(torch.ops.aten.cat.default)
    assert [(each.name, each.default_value) for each in arguments] == [
        ("tensors", None),
        ("dim", 0),
    ]


def test_each_name_is_tested():
    tree = ast.parse(Path(internals.__file__).read_text())
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in (each for each in tree.body if isinstance(each, ast.Assign | ast.AnnAssign)):
        names |= {
            n.id
            for n in ast.walk(node)
            if isinstance(getattr(n, "ctx", 0), ast.Store) and hasattr(n, "id")
        }
    tested = set(re.findall(r"internals\.(\w+)", Path(__file__).read_text()))
    assert {name for name in {*names, *internals.__all__} if name[0] != "_"} <= tested


def private_attributes(tree):
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node for node in attributes if re.match("_[^_]", node.attr)]


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    del trees[SOURCE / "_utils/torch_internals.py"]
    holders = (
        torch,
        torch.ones(1),
        nn.GRU(1, 1),
        torch.optim.SGD([torch.zeros(1)]),
        dist,
        dist.ProcessGroup,
    )
    torchs = {name for each in holders for name in dir(each)}
    found = []
    for path, tree in trees.items():
        ours = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        for node in private_attributes(tree):
            is_own = getattr(node.value, "id", "") == "self" or node.attr in ours
            if not is_own and (node.attr in torchs or re.match("_(raw_)?saved_(?!at)", node.attr)):
                found.append(f"{path}:{node.lineno}: {node.attr}")
        imports = (
            ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)
        )
        found += [line for line in imports if re.match(r"\w+ torch.*[. ]_", line)]
    assert not found
