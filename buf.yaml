version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
breaking:
  use:
    - FILE
    - FIELD_NO_DELETE_UNLESS_NAME_RESERVED
    - FIELD_NO_DELETE_UNLESS_NUMBER_RESERVED
  ignore_only:
    # What a worker tells its gateway may go with the protocol's version, if it is reserved.
    FIELD_NO_DELETE:
      - protos/triptych/v1/worker.proto
