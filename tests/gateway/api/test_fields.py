"""No field that would change an answer is ignored, and ordinary clients' habits do no harm."""

import gzip
import json
import logging

import pytest
from anthropic.types import beta
from anthropic.types.beta import message_create_params
from openai.types import chat, responses, shared_params

from triptych_gateway.api.anthropic import request as messages
from triptych_gateway.api.openai.chat_request import ChatRequest
from triptych_gateway.api.openai.messages import ChatMessage
from triptych_gateway.api.openai.responses import request as responses_request
from triptych_gateway.api.openai.responses.tools import ResponsesFunction
from triptych_gateway.api.openai.tools import ChatFunction

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
# Each kind changes neither what the model reads nor what it writes.
HARMLESS = {
    "billing, routing and records": """access_programs billing_policy betas diagnostics
        fallback_credit_token id_slot inference_geo metadata priority request_id rid
        safety_identifier server_timeout_minutes service_tier session_id storage_routing store
        user user_profile_id workspace_id""",
    "caches": """cache_control cache_prompt prompt_cache_key
        prompt_cache_options prompt_cache_retention""",
    "how an answer is delivered": """eager_input_streaming generate_summary return_meta_info
        return_cached_tokens_details return_mm_kwargs return_spec_tokens_details
        return_token_offsets spaces_between_special_tokens stream_interval stream_options
        stream_reasoning summary timings_per_token""",
    "settings of something that is refused": """background_options dry_allowed_length dry_base
        dry_penalty_last_n dry_sequence_breakers dynatemp_exponent max_tool_calls mirostat_eta
        mirostat_tau n_keep repeat_last_n return_flat_raw_output_top_logprobs
        return_flat_raw_sampling_mask routed_experts_prompt_start routed_experts_start_len
        sampling_logprobs_mode truncation_side xtc_threshold""",
    "what no chat template reads": "name output_schema type",
    "checks of signatures, which ours do not have": "block_binding",
}
IGNORED = {name for names in HARMLESS.values() for name in names.split()}
SDK_TYPES = [
    (chat.completion_create_params.CompletionCreateParamsStreaming, ChatRequest),
    (chat.ChatCompletionAssistantMessageParam, ChatMessage),
    (chat.ChatCompletionToolMessageParam, ChatMessage),
    (chat.ChatCompletionUserMessageParam, ChatMessage),
    (shared_params.FunctionDefinition, ChatFunction),
    (
        responses.response_create_params.ResponseCreateParamsStreaming,
        responses_request.ResponsesRequest,
    ),
    (responses.ResponseTextConfigParam, responses_request.TextOptions),
    (shared_params.Reasoning, responses_request.ReasoningOptions),
    (responses.FunctionToolParam, ResponsesFunction),
    (message_create_params.MessageCreateParamsStreaming, messages.MessagesRequest),
    (beta.BetaThinkingConfigEnabledParam, messages.ThinkingOptions),
    (beta.BetaOutputConfigParam, messages.OutputConfig),
    (beta.BetaToolParam, messages.AnthropicTool),
]
# What each server's chat request has besides OpenAI's fields.
OF_PEERS = {
    "vLLM": """add_generation_prompt add_special_tokens allowed_token_ids bad_words cache_salt
        chat_template chat_template_kwargs continue_final_message documents ec_transfer_params echo
        ignore_eos include_reasoning include_stop_str_in_output kv_transfer_params length_penalty
        logprob_token_ids media_io_kwargs min_p min_tokens mm_processor_kwargs priority
        prompt_logprobs repetition_detection repetition_penalty request_id return_mm_kwargs
        return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids
        routed_experts_prompt_start session_id skip_special_tokens spaces_between_special_tokens
        stop_token_ids stream_interval structured_outputs thinking_token_budget top_k
        truncate_prompt_tokens truncation_side use_beam_search vllm_xargs watermarking""",
    "SGLang": """custom_logit_processor custom_params doc_split_options ebnf extra_key images_config
        input_ids lora_path max_dynamic_patch min_dynamic_patch no_stop_trim reasoning regex
        return_cached_tokens_details return_flat_raw_output_top_logprobs
        return_flat_raw_sampling_mask return_hidden_states return_input_ids_in_sglext
        return_meta_info return_output_ids_in_sglext return_prompt_token_ids return_routed_experts
        return_sampling_mask return_spec_tokens_details rid routed_experts_start_len
        sampling_logprobs_mode separate_reasoning session_params stop_regex stream_reasoning task
        thinking use_audio_in_video video_config watermark""",
    "llama.cpp": """cache_prompt dry_allowed_length dry_base dry_multiplier dry_penalty_last_n
        dry_sequence_breakers dynatemp_exponent dynatemp_range grammar id_slot image_data
        json_schema lora min_keep mirostat mirostat_eta mirostat_tau n_indent n_keep n_predict
        n_probs post_sampling_probs repeat_last_n repeat_penalty response_fields return_tokens
        samplers t_max_predict_ms timings_per_token typical_p xtc_probability xtc_threshold""",
}


def undecided(names, ours):
    return set(names) - ours.model_fields.keys() - ours.unsupported.keys() - IGNORED


@pytest.mark.parametrize(("theirs", "ours"), SDK_TYPES)
def test_every_field_of_the_sdks_is_honoured_harmless_or_refused(theirs, ours):
    assert theirs.__annotations__
    assert undecided(theirs.__annotations__, ours) == set()


@pytest.mark.parametrize("peer", OF_PEERS)
def test_so_is_every_field_of_other_servers(peer):
    assert undecided(OF_PEERS[peer].split(), ChatRequest) == set()


async def answer(stack, path=CHAT, **fields):
    body = {"messages": HI, "max_tokens": 4, "temperature": 0} | fields
    return await stack.http.post(path, content=json.dumps(body))


async def test_each_is_refused_by_name_or_changes_nothing(stack):
    for name in ChatRequest.unsupported:
        refused = await answer(stack, **{name: "anything"})
        assert f"`{name}` is not supported" in refused.json()["error"]["message"]
    unread = dict.fromkeys([*IGNORED - {"stream_options"}, "nobody_has_this"], 1)
    plain, loaded = [(await answer(stack, **each)).json()["choices"] for each in ({}, unread)]
    assert loaded == plain
    assert (await answer(stack, "/v1/messages", speed="fast", **unread)).status_code == 200


async def tokens(stack, **body):
    return (await stack.http.post("/tokenize", content=json.dumps(body))).json()["tokens"]


async def test_half_of_a_surrogate_pair_is_a_replacement_character(stack):
    def history(text):
        arguments = json.dumps({text: text})
        call = {"id": text, "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": text, "content": text}
        return [*HI, {"role": "assistant", "content": text, "tool_calls": [call]}, result]

    cut, replaced = (history(f"😀{each}") for each in ("\ud83d", "\ufffd"))
    assert await tokens(stack, messages=cut) == await tokens(stack, messages=replaced)


async def test_a_refusal_is_the_assistants_text(stack):
    expected = await tokens(stack, messages=[*HI, {"role": "assistant", "content": "No."}])
    for turn in ({"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}):
        assert await tokens(stack, messages=[*HI, {"role": "assistant"} | turn]) == expected


async def test_allowed_tools_rules_out_the_others(stack):
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    allowed = await tokens(stack, messages=HI, tools=tools, tool_choice=choice)
    assert allowed == await tokens(stack, messages=HI, tools=tools[1:])


async def test_claude_codes_changing_header_leaves_the_prefix_alone(stack):
    for turn in "12":
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={turn};", "Be brief. " * 20]
        system = [{"type": "text", "text": text} for text in texts]
        usage = (await answer(stack, "/v1/messages", system=system)).json()["usage"]
    assert usage["cache_read_input_tokens"] > 200


async def test_a_wrong_model_is_the_first_error(stack):
    body = {"model": "gpt-5", "input": "Hi", "text": {"verbosity": "low"}}
    response = await stack.http.post("/v1/responses", json=body)
    assert (response.status_code, stack.model in response.text) == (404, True)


async def test_a_compressed_body_is_refused_by_its_encoding(stack):
    body = gzip.compress(json.dumps({"messages": HI}).encode())
    response = await stack.http.post(CHAT, content=body, headers={"content-encoding": "gzip"})
    assert (response.status_code, "'gzip'" in response.text) == (415, True)


async def test_an_offer_of_http2_is_passed_over_in_silence(stack, caplog):
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEA"}
    body = {"messages": HI, "max_tokens": 1}
    assert (await stack.http.post(CHAT, json=body, headers=headers)).status_code == 200
    assert [each.message for each in caplog.records if each.levelno >= logging.WARNING] == []
