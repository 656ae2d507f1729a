"""Options of OpenAI, vLLM and SGLang that would change an answer, and that we do not honour."""

from typing import Any

# Each with the values, besides null, that change nothing.
IN_REQUEST: dict[str, list[Any]] = {
    "add_special_tokens": [False],
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "chat_template": [],
    "custom_logit_processor": [],
    "do_sample": [],
    "documents": [[]],
    "ebnf": [],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "grammar": [],
    "guided_grammar": [],
    "guided_whitespace_pattern": [],
    "images": [[]],
    "include_stop_str_in_output": [False],
    "json_schema": [],
    "length_penalty": [1],
    "logits_processors": [[]],
    "lora_path": [],
    "max_new_tokens": [],
    "max_output_tokens": [],
    "media_io_kwargs": [{}],
    "modalities": [["text"]],
    "no_repeat_ngram_size": [0],
    "no_stop_trim": [False],
    "prompt_logprobs": [],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "stop_regex": [[]],
    "structural_tag": [],
    "truncate_prompt_tokens": [],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],
}
IN_MESSAGE: dict[str, list[Any]] = {
    "audio": [],
    "function_call": [],
    "images": [[]],
}
IN_IMAGE: dict[str, list[Any]] = {
    "max_pixels": [],
    "min_pixels": [],
    "pages": [],
    "resized_height": [],
    "resized_width": [],
}
IN_FILE: dict[str, list[Any]] = {**IN_IMAGE, "dpi": [], "file_id": [], "page_range": []}
BESIDE_FILE: dict[str, list[Any]] = {"detail": ["auto"], "pages": []}  # they belong inside it
# A video is sampled by the request's `mm_processor_kwargs`, and a file is always read whole.
IN_MEDIA: dict[str, list[Any]] = {
    **IN_IMAGE,
    "detail": ["auto"],
    "fps": [],
    "max_frames": [],
    "min_frames": [],
    "nframes": [],
    "num_frames": [],
    "total_pixels": [],
    "use_audio_in_video": [False],
    "video_end": [],
    "video_start": [0],
}
IN_STRUCTURED_OUTPUTS: dict[str, list[Any]] = {
    "disable_additional_properties": [False],
    "grammar": [],
    "structural_tag": [],
    "whitespace_pattern": [],
}
