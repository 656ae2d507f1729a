version: v2
clean: true
managed:
  enabled: true
  override:
    # Change this to the module that will hold the generated code.
    - file_option: go_package_prefix
      value: example.com/triptych/gen
plugins:
  - local: protoc-gen-go
    out: sdk/go/gen
    opt: paths=source_relative
  - local: protoc-gen-go-grpc
    out: sdk/go/gen
    opt: paths=source_relative
