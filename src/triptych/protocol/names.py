"""Enum values as people, JSON and metrics spell them."""

from triptych import v1 as pb


def stage_name(stage: "pb.Stage.ValueType") -> str:
    return pb.Stage.Name(stage).removeprefix("STAGE_").lower()


def finish_name(reason: "pb.FinishReason.ValueType") -> str:
    return pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()


def modality_name(modality: "pb.Modality.ValueType") -> str:
    return pb.Modality.Name(modality).removeprefix("MODALITY_").lower() if modality else "image"
