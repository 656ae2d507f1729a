"""Checks each worker's pools against the largest image that the limits allow."""

from triptych import v1 as pb
from triptych.models.checkpoint import Checkpoint
from triptych.multimodal.resolution import Resolution
from triptych.settings import FrontSettings


class CapacityCheck:
    """A test of a joining worker's pools, so that a small one shows before a request meets it."""

    def __init__(self, checkpoint: Checkpoint, settings: FrontSettings) -> None:
        resolution = Resolution.from_settings(checkpoint.family, settings)
        self._largest = None
        if checkpoint.family.encoders:
            size = checkpoint.family.images.largest_size(settings.max_image_pixels)
            self._largest = resolution.within_tokens(size, low_detail=False).placeholders
        self._model_context = checkpoint.context_tokens

    def shortfall(self, capabilities: pb.Capabilities) -> str:
        """What to change so that the largest image is served; empty if it is already."""
        if not self._largest:
            return ""
        tokens = len(self._largest.token_ids)
        if 0 < capabilities.max_image_tokens < self._largest.rows:
            held, flag = capabilities.max_image_tokens, "--embedding-pool-tokens"
        elif 0 < capabilities.max_context_tokens <= tokens < self._model_context:
            held, flag = capabilities.max_context_tokens, "--kv-pool-tokens"
        else:
            return ""
        return (
            f"it holds {held} tokens, but the largest image takes {tokens} and would be refused; "
            f"raise its {flag} or lower --max-image-tokens"
        )
