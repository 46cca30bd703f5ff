# For `make cross-macos`. ZIG_PYTHON names a Python that has ziglang, which brings macOS's headers.
# Python's headers are this host's, so the module shows that the source builds, and is not for use.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_PYTHON)
set(CMAKE_CXX_COMPILER "${CMAKE_CURRENT_LIST_DIR}/zig-c++" "${ZIG_PYTHON}")
set(CMAKE_AR "${ZIG_PYTHON}")
set(CMAKE_CXX_ARCHIVE_CREATE "<CMAKE_AR> -m ziglang ar qcs <TARGET> <OBJECTS>")
set(CMAKE_CXX_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL true)  # Nothing is installed.
