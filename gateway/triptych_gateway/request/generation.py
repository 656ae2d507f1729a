"""The one internal request, as every API hands it over and as the stages need it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from triptych import v1 as pb
from triptych.multimodal.item import MediaItem
from triptych.structured_output.grammar import Grammar
from triptych_gateway.fleet.adapter_files import ServedAdapter
from triptych_gateway.fleet.needs import WorkerNeeds
from triptych_gateway.outputs.answer_parser import ParsingPlan


@dataclass(frozen=True)
class GenerationRequest:
    """One prompt to answer or to pool, from whichever API it came. Nothing in it is checked."""

    messages: Sequence[pb.Message]
    sampling: pb.Sampling
    model: str = ""  # empty for the caller's default
    stop_strings: Sequence[str] = ()
    n: int = 1
    cache_salt: str = ""
    progress_id: str = ""  # under which its client may ask for its stage
    may_retract_calls: bool = True  # or its client takes a call that has begun as the answer's
    thinks_by_default: bool = True  # or only if the request asks for that
    separate_reasoning: bool | None = None
    task: str = "generate"  # or "embed", or "score", whose messages are a query and a document
    label: str = ""  # what errors call it, if it is one of several
    prompts_in_all: int = 1
    input_type: str = ""
    instruction: str | None = None
    add_special_tokens: bool | None = None
    # The rest are as in the `GenerateRequest` message.
    raw_prompt: pb.RawPrompt | None = None
    tools: Sequence[pb.Tool] = ()
    tool_choice: pb.ToolChoice = field(default_factory=pb.ToolChoice)
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    thinking_token_budget: int | None = None
    chat_template_kwargs: str = ""  # a JSON object
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    skip_special_tokens: bool = True
    mm_processor_kwargs: pb.ProcessorOptions = field(default_factory=pb.ProcessorOptions)
    repetition_detection: pb.RepetitionDetection = field(default_factory=pb.RepetitionDetection)
    field_confidence: bool = False


@dataclass(frozen=True)
class PreparedRequest:
    """A checked request, in the form that the workers take."""

    prompt: pb.Prompt
    images: list[MediaItem]
    samplings: list[pb.Sampling]  # one for each answer, with every default filled in; blank to pool
    parsing: ParsingPlan | None = None  # if its answers may hold reasoning or calls
    skipped_token_ids: frozenset[int] = frozenset()  # which add nothing to the text
    new_grammar: Callable[[], Grammar] | None = None  # of its format, if it wants confidence
    adapter: ServedAdapter | None = None

    @property
    def context_tokens(self) -> int:
        """The most tokens that one answer and its prompt can come to."""
        return len(self.prompt.token_ids) + self.samplings[0].max_tokens

    @property
    def needs(self) -> WorkerNeeds:
        return WorkerNeeds(bool(self.images), self.context_tokens, adapter=self.adapter)
