"""The adapters that were loaded at run time, as gateways and workers pass them to each other."""

from collections.abc import Iterable

from triptych import v1 as pb


class AdapterRecords(dict[str, pb.AdapterRecord]):
    """The latest for each name. An unloaded name keeps its record, or an older one would return."""

    def merge(self, records: Iterable[pb.AdapterRecord]) -> None:
        for record in records:
            known = self.get(record.name, pb.AdapterRecord())
            if (record.version, record.digest) > (known.version, known.digest):
                self[record.name] = record
