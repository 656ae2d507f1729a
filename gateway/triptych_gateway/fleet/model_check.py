"""Tells the workers that have the gateway's model from those that only look like it."""

from triptych import v1 as pb
from triptych.models.checkpoint import Checkpoint
from triptych.protocol.version import PROTOCOL_VERSION


class ModelCheck:
    """The files and the weights that the gateway's `--model` stands for.

    A gateway downloads no weights. It learns their digest from the first worker that got them from
    the same place, and from then on the name means those bytes.
    """

    def __init__(self, checkpoint: Checkpoint, allowed_weights: list[str]) -> None:
        self._name = checkpoint.name
        self._pairing_digest = checkpoint.pairing_digest
        self._origins = set(checkpoint.weights_origins)
        self._allowed_weights = set(allowed_weights)
        self._weights = ""

    def difference(self, worker: pb.WorkerInfo) -> str:
        """Why the worker may not answer under this model's name; empty if it may."""
        model = worker.model
        if worker.protocol_version != PROTOCOL_VERSION:
            return (
                f"it is of another release: its protocol version is {worker.protocol_version or 1}"
                f", and the gateway's is {PROTOCOL_VERSION}"
            )
        if model.config_digest != self._pairing_digest:
            return (
                f"its model, {model.name}, has other files or another --runner than the gateway's"
            )
        if not self._weights and self._has_our_origin(model):
            self._weights = model.whole_weights_digest
        if {model.whole_weights_digest, "*"} & {self._weights, *self._allowed_weights}:
            return ""
        return (
            f"its weights, from {model.name}, are not known to be those of {self._name}. To serve "
            f"them under that name, give the gateway --allowed-weights {model.whole_weights_digest}"
        )

    def _has_our_origin(self, model: pb.ModelIdentity) -> bool:
        if not self._origins:
            return model.name == self._name
        return not self._origins.isdisjoint([model.whole_weights_digest, *model.weights_origins])
