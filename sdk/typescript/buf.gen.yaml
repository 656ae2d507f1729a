version: v2
clean: true
plugins:
  - local: sdk/typescript/node_modules/.bin/protoc-gen-es
    out: sdk/typescript/gen
    opt: [target=ts, import_extension=js]
