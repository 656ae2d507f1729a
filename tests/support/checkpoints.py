"""Builds a tiny random checkpoint of each family, offline."""

import json
import shutil

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CONTEXT_TOKENS = 1024
PINPOINTS = [[28, 56], [56, 28], [56, 56], [84, 28], [28, 84]]
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 48,
}
QWEN_HYBRID_LAYERS = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("linear", "linear", "full", "linear", "full")],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}


def build(family, folder, seed=0):
    torch.manual_seed(seed)
    processor, config = BUILDERS[family](family)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("proj.bias"):
            weight.data.normal_(std=0.2)
        if name.endswith("A_log"):  # as initialised, a recurrent state forgets within a few tokens
            weight.data.uniform_(-6, -1)
    model.generation_config = hf.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id)
    if family == "qwen2_5_vl":  # as published
        model.generation_config.repetition_penalty = 1.05
        model.to(torch.bfloat16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def twin_of(model, folder):
    """A copy whose every tensor is the same for its first 4 KiB, and has other signs after that."""
    file = shutil.copytree(model, folder) / "model.safetensors"
    content = bytearray(file.read_bytes())
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_start])
    header.pop("__metadata__")
    for tensor in header.values():
        start, end = (data_start + offset for offset in tensor["data_offsets"])
        for sign_byte in range(start + 4096 + 3, end, 4):
            content[sign_byte] ^= 0x80
    file.write_bytes(content)
    return str(folder)


def edit_json(path, without=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in without}))


def byte_tokenizer(specials, adds_bos=False, **named):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", *specials, *named.values()])
    if adds_bos:
        bos = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    return hf.TokenizersBackend(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=named,
    )


def _template(image):
    return (
        "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _text(tokenizer, **extra):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT_TOKENS,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        **extra,
    }


def _smolvlm(family):
    prefix = {"smolvlm": "SmolVLM", "idefics3": "Idefics3"}[family]
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    frames = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"]
    tokenizer = byte_tokenizer([*frames, *cells], image_token="<image>")
    parts = {"video_processor": hf.SmolVLMVideoProcessor()} if family == "smolvlm" else {}
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(
            size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
        ),
        tokenizer=tokenizer,
        image_seq_len=4,
        chat_template="<s>" + _template("<image>"),
        **parts,
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=_text(tokenizer, model_type="llama"),
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def _llava(family):
    tokenizer = byte_tokenizer([], adds_bos=True, image_token="<image>")
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    if family == "llava":
        prefix, tiling, text = "Llava", {}, _text(tokenizer, model_type="llama")
        image_processor = hf.CLIPImageProcessor(**sizes)
    else:
        prefix, tiling = "LlavaNext", {"image_grid_pinpoints": PINPOINTS}
        text = _text(tokenizer, model_type="mistral", sliding_window=48)
        image_processor = hf.LlavaNextImageProcessor(**sizes, **tiling)
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=image_processor,
        tokenizer=tokenizer,
        patch_size=7,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=_template("<image>\n"),
    )
    return processor, getattr(hf, f"{prefix}Config")(
        text_config=text,
        vision_config=hf.CLIPVisionConfig(**TOWER, image_size=28, patch_size=7),
        image_token_index=tokenizer.image_token_id,
        **tiling,
    )


def _qwen(family):
    start, end = "<|vision_start|>", "<|vision_end|>"
    tokenizer = byte_tokenizer(
        [start, end], image_token="<|image_pad|>", video_token="<|video_pad|>"
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 14, "initializer_range": 0.2}
    if family == "qwen2_5_vl":
        prefix, video = "Qwen2_5_VL", hf.Qwen2VLVideoProcessor()
        text = _text(tokenizer, rope_parameters=rope)
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
    else:
        prefix, video = "Qwen3VL", hf.Qwen3VLVideoProcessor()
        rope["mrope_interleaved"] = True
        layers = {"head_dim": 16} | (QWEN_EXPERTS if family.endswith("moe") else {})
        vision["num_position_embeddings"] = 64
        if family.startswith("qwen3_5"):
            rope |= {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
            layers |= QWEN_HYBRID_LAYERS
        else:
            vision["deepstack_visual_indexes"] = [0, 1]
        text = _text(tokenizer, rope_parameters=rope, **layers)
    processor = getattr(hf, f"{prefix}Processor")(
        image_processor=hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=28 * 28 * 400),
        tokenizer=tokenizer,
        video_processor=video,
        chat_template=_template(f"{start}<|image_pad|>{end}"),
    )
    return processor, hf.CONFIG_MAPPING[family](
        text_config=text,
        vision_config=vision,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(start),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(end),
        tie_word_embeddings=family in ("qwen3_vl", "qwen3_5"),
    )


def _gemma4(family):
    """gemma4 is built like the published E2B, and gemma4_moe like the 26B-A4B."""
    names = ["image", "boi", "eoi", "audio", "boa", "eoa"]
    markup = ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"]
    named = {f"{name}_token": token for name, token in zip(names, markup, strict=True)}
    tokenizer = byte_tokenizer(["<|video|>"], **named)
    processor = hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=140),
        tokenizer=tokenizer,
        video_processor=hf.Gemma4VideoProcessor(),
        chat_template="<s>" + _template("<|image|>"),
    )
    sliding, full = "sliding_attention", "full_attention"
    text = _text(tokenizer, head_dim=16, global_head_dim=32, sliding_window=40)
    text |= {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}
    if family == "gemma4":
        text |= {"layer_types": [sliding, sliding, sliding, full, sliding, full]}
        text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    else:
        text |= {"layer_types": [sliding, sliding, full], "hidden_size_per_layer_input": 0}
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        text |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
        text |= {"moe_intermediate_size": 32, "use_bidirectional_attention": "vision"}
        audio = None
    vision = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
    return processor, hf.Gemma4Config(
        text_config=text | {"num_hidden_layers": len(text["layer_types"])},
        vision_config=vision | {"position_embedding_size": 512},
        audio_config=audio,
        video_token_id=processor.video_token_id,
        tie_word_embeddings=False,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names[:5]},
    )


BUILDERS = {
    "smolvlm": _smolvlm,
    "idefics3": _smolvlm,
    "llava": _llava,
    "llava_next": _llava,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": _qwen,
    "qwen3_vl_moe": _qwen,
    "qwen3_5": _qwen,
    "qwen3_5_moe": _qwen,
    "gemma4": _gemma4,
    "gemma4_moe": _gemma4,
}
FAMILIES = list(BUILDERS)
