# Stubs for all four languages, from local plugins. `examples/build` installs the plugins.
version: v2
inputs:
  - directory: ../proto
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example/gen
  disable:
    - file_option: java_package
plugins:
  - local: [go, -C, go, tool, protoc-gen-go]
    out: go/gen
    opt: paths=source_relative
  - local: [go, -C, go, tool, protoc-gen-go-grpc]
    out: go/gen
    opt: paths=source_relative

  - protoc_builtin: java
    protoc_path: java/target/plugins/protoc.exe
    out: java/gen
  - local: java/target/plugins/protoc-gen-grpc-java.exe
    out: java/gen

  # grpcio-tools has its gRPC generator inside protoc, where buf can reach it only by this flag.
  - protoc_builtin: python
    protoc_path: [python/.venv/bin/python, -m, grpc_tools.protoc, --grpc_python_out=python]
    out: python
  - local: python/.venv/bin/protoc-gen-mypy
    out: python
    opt: quiet
  - local: python/.venv/bin/protoc-gen-mypy_grpc
    out: python
    opt: quiet

  - local: typescript/node_modules/.bin/protoc-gen-es
    out: typescript/src/gen
    opt: [target=ts, import_extension=ts, erasable_syntax=true]
