"""Small random models that take images, and plain transformers' way to give them a conversation."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from freewheel.chat.renderer import Renderer
from freewheel.config.sections.vision import VisionSettings
from freewheel.image import FIRST_IMAGE_TOKEN
from freewheel.model.folder import read_config
from freewheel.model.tiny_tokenizer import save_tiny_tokenizer
from freewheel.vision.intake import open_picture
from freewheel.vision.processor import ImageProcessor

from support.families import FAMILIES, QWEN_TOWER, TOWER, WRAPPERS
from support.models import SHAPE, save_config

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
KINDS = ("idefics3", "qwen3_5", "gemma3")
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
MARKERS = {
    "idefics3": ["<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", *TILES],
    "qwen3_5": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma3": [
        "<image_soft_token>",
        "<end_of_turn>",
        "<start_of_image>",
        "<end_of_image>",
        "<start_of_turn>",
    ],
}
"""Each family's image token comes first."""
MARKERS["qwen3_5_moe"] = MARKERS["qwen3_5"]
SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)
"""Like SmolVLM's, it knows no tools, and leaves out the space before an image."""
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}


def save_vision_model(folder, kind):
    """With its family's markers, template and image processor. Its tokenizer merges only line breaks."""
    folder.mkdir(exist_ok=True)
    save_tiny_tokenizer(folder, ["\n\n\n"] * 9, 261)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS[kind])
    image_token = tokenizer.token_to_id(MARKERS[kind][0])
    text = SHAPE | {"vocab_size": tokenizer.get_vocab_size()}
    tower = TOWER | {"image_size": 16, "patch_size": 4, "initializer_range": 0.15}
    if kind == "idefics3":
        config = {"text_config": text | {"model_type": "llama"}, "vision_config": tower, "pad_token_id": 0}
        config |= {"scale_factor": 2, "image_token_id": image_token}
        pixels = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        template = SMOL_TEMPLATE
    elif kind.startswith("qwen3_5"):
        tower = QWEN_TOWER | {"num_position_embeddings": 16, "patch_size": 4, "initializer_range": 0.15}
        text |= WRAPPERS[kind]["text_config"] | {"rope_parameters": ROPE}
        config = {"text_config": text, "vision_config": tower}
        config["image_token_id"] = image_token
        pixels = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1600}}
        template = (TEMPLATES / "qwen3_5_nothink.jinja").read_text()
    else:
        text |= FAMILIES["gemma3_text"] | {"final_logit_softcapping": None}
        config = {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 16}
        config["image_token_index"] = image_token
        pixels = {"size": {"height": 16, "width": 16}}
        template = (TEMPLATES / "gemma3.jinja").read_text()
    save_config(folder, transformers.AutoConfig.for_model(kind, **config))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    if kind == "gemma3":  # its projector starts at zero, so that every image would look alike
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.3)
        model.save_pretrained(folder)
    return folder


def renderer_for(folder, **settings):
    processor = ImageProcessor(folder, read_config(folder), VisionSettings(**settings))
    return Renderer.from_folder(folder, {}, "the model", images=processor)


@cache
def plain_processor(folder):
    """transformers' own, which is the reference for an image's tokens."""
    kind = read_config(folder)["model_type"]
    extra = {}
    if kind == "gemma3":
        extra = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        extra["eoi_token"] = "<end_of_image>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=extra)
    template = (folder / "chat_template.jinja").read_text()
    if kind == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        return transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=template)
    if kind == "gemma3":
        pixels = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        return transformers.Gemma3Processor(pixels, tokenizer, template, image_seq_length=16)
    return _QwenWithoutVideo(
        transformers.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer, None, template
    )


class _QwenWithoutVideo(transformers.Qwen3VLProcessor):
    """Its video processor needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


def plain_inputs(folder, tokens, images):
    """The model's keywords for a sequence. Each image's tokens come from the processor, given only it."""
    processor = plain_processor(folder)
    by_first_id = {image.ids[0]: image for image in images}
    placeholder = "<start_of_image>" if hasattr(processor, "boi_token") else processor.image_token
    if placeholder == "<|image_pad|>":
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    ids = []
    is_image = []
    pictures = []
    for token in tokens:
        if token < FIRST_IMAGE_TOKEN:
            ids.append(token)
            is_image.append(0)
        elif token in by_first_id:
            pictures.append(open_picture(by_first_id[token]))
            own = processor(text=placeholder, images=pictures[-1:], add_special_tokens=False)["input_ids"][0]
            own = own[1:-1] if placeholder == "<start_of_image>" else own  # its line breaks are ordinary text
            ids += own
            is_image += [int(id == processor.image_token_ids[0]) for id in own]
    assert len(ids) == len(tokens)
    inputs = {"input_ids": torch.tensor([ids])}
    if pictures:
        inputs |= processor.image_processor(pictures, return_tensors="pt")
        inputs.pop("num_crops", None)
        if placeholder == "<start_of_image>":
            inputs["token_type_ids"] = torch.tensor([is_image])
        elif "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = torch.tensor([is_image])
    return inputs


def plain_image_logprobs(model, folder, tokens, images):
    """The log-probability of every token but the first."""
    inputs = plain_inputs(folder, tokens, images)
    logits = model(**inputs, use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


def image_tokens(folder, image):
    """Its run of ids."""
    tokens = renderer_for(folder).prompt([{"role": "user", "content": [image.as_part()]}], [])
    return [token for token in tokens if token >= FIRST_IMAGE_TOKEN]
