"""Prompts with pictures, which a vision-language model's processor turns into tokens and tensors."""

from typing import Any

import torch

from headrace._native import engine, path_argument
from headrace.errors import ArgumentError, HeadraceError, describe
from headrace.generating.requests import Encoded
from headrace.loading.tokenizers import processor_of


def open_images(paths: list[str]) -> list[Any]:
    """Upright, and on white where they are transparent."""
    if not paths:
        return []
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise HeadraceError("Pictures need Pillow. Run 'pip install pillow'.") from None
    images = []
    for path in paths:
        try:
            with Image.open(path_argument(path)) as file:
                image = ImageOps.exif_transpose(file).convert("RGBA")
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ArgumentError(
                f"'{engine.printable(path)}' cannot be read as a picture ({describe(error)}). Give the path of a PNG "
                "or JPEG file."
            ) from None
        images.append(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
    return images


class Pictures:
    def __init__(self, model: Any, images: list[Any]) -> None:
        self._processor, self._images = processor_of(model), images
        self.chat_template = self._processor.chat_template

    def _with_pictures(self, chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
        turns = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
        question = next(each for each in turns if each["role"] == "user")
        question["content"][:0] = [{"type": "image", "image": image} for image in self._images]
        return turns

    def encode(self, prompt: Any) -> Encoded:
        """A text must show where the pictures go, as its model expects. A chat gets them before its first question."""
        try:
            if isinstance(prompt, str):
                inputs = self._processor(text=prompt, images=self._images, return_tensors="pt")
            else:
                inputs = self._processor.apply_chat_template(
                    self._with_pictures(prompt),
                    add_generation_prompt=True,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                )
        except Exception as error:
            raise ArgumentError(f"The model's processor refuses the prompt ({describe(error)}). Correct it.") from error
        others = {name: x for name, x in inputs.items() if torch.is_tensor(x) and name != "attention_mask"}
        return Encoded(others.pop("input_ids")[0].tolist(), others)
