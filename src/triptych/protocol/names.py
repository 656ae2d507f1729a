"""Enum values as people, JSON and metrics spell them."""

from triptych import v1 as pb
from triptych.errors import InvalidRequest


def stage_name(stage: "pb.Stage.ValueType") -> str:
    return pb.Stage.Name(stage).removeprefix("STAGE_").lower()


def finish_name(reason: "pb.FinishReason.ValueType") -> str:
    return pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()


def modality_name(modality: "pb.Modality.ValueType") -> str:
    names = {
        pb.MODALITY_UNSPECIFIED: "image",
        pb.MODALITY_VIDEO: "video",
        pb.MODALITY_AUDIO: "audio",
    }
    if modality not in names:
        raise InvalidRequest(f"modality {modality} is not known")
    return names[modality]
