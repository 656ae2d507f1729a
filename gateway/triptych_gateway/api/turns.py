"""Gathers what a dialect sends as several messages or items into one turn."""

from triptych import v1 as pb


def current_turn(messages: list[pb.Message], role: "pb.Role.ValueType") -> pb.Message:
    """The last message if it has this role, or else a new one.

    Agents send instructions in the middle of a conversation. Some chat templates refuse a system
    message there and others drop it, so those are given as the user's.
    """
    if role == pb.ROLE_SYSTEM and messages and messages[-1].role != pb.ROLE_SYSTEM:
        role = pb.ROLE_USER
    if not messages or messages[-1].role != role:
        messages.append(pb.Message(role=role))
    return messages[-1]


def end_paragraph(message: pb.Message) -> None:
    """Keeps what is added next apart, since many templates put nothing between two parts."""
    if message.parts and message.parts[-1].text:
        message.parts[-1].text += "\n\n"
