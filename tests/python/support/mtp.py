"""Qwen3.5's multi-token prediction layer, made of transformers' modules, and its files."""

import gguf
import torch
from safetensors.torch import load_file, save_file

from support.families import family_model
from support.gguf_files import edit_gguf, save_gguf


class MtpLayer:
    def __init__(self, trunk, **settings):
        self.trunk = trunk
        config = trunk.config
        self.body = family_model(
            config.model_type, num_hidden_layers=1, layer_types=["full_attention"], **settings
        )
        width = config.hidden_size
        self.join = torch.randn(width, 2 * width) / (2 * width) ** 0.5
        self.norms = [type(trunk.model.norm)(width, config.rms_norm_eps) for _ in range(2)]
        for norm in self.norms:
            torch.nn.init.uniform_(norm.weight, -0.5, 0.5).requires_grad_(False)

    @torch.no_grad()
    def draft_logits(self, text, count):
        """Yields the logits of `count` greedy drafts after `text`."""
        ids = torch.tensor([text])
        hidden = self.trunk.model(ids[:, :-1], use_cache=False).last_hidden_state
        hidden = torch.nn.functional.pad(hidden, (0, 0, 1, 0))
        for _ in range(count):
            parts = self.norms[0](self.trunk.model.embed_tokens(ids)), self.norms[1](hidden)
            joined = torch.cat(parts, -1) @ self.join.T
            own = self.body.model(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            logits = self.trunk.lm_head(own)
            yield logits.flatten().numpy()
            ids, hidden = torch.cat([ids, logits.argmax(-1)], 1), torch.cat([hidden, own], 1)

    def save_folder(self, folder):
        self.body.save_pretrained(folder)
        file = folder / "model.safetensors"
        own = {
            name.replace("model.", "mtp.", 1): tensor.clone()
            for name, tensor in load_file(file).items()
            if name.startswith(("model.layers.", "model.norm."))
        }
        own["mtp.fc.weight"] = self.join
        for name, norm in zip(("embedding", "hidden"), self.norms, strict=True):
            own[f"mtp.pre_fc_norm_{name}.weight"] = norm.weight.data
        self.trunk.save_pretrained(folder)
        save_file(load_file(file) | own, file)
        return folder

    def save_gguf(self, path, alone=False):
        """With `alone`, it leaves out the trunk's layers, as llama.cpp's `mtp-` files do."""
        config, scratch = self.trunk.config, path.with_suffix(".scratch")
        at = f"blk.{config.num_hidden_layers}."
        own = {
            tensor.name.replace("blk.0.", at).replace("output_norm", f"{at}nextn.shared_head_norm"):
            tensor.data.copy()
            for tensor in gguf.GGUFReader(save_gguf(self.body, scratch)).tensors
            if tensor.name.startswith(("blk.0.", "output_norm"))
        }  # fmt: skip
        own[f"{at}nextn.eh_proj.weight"] = self.join.numpy()
        for name, norm in zip(("enorm", "hnorm"), self.norms, strict=True):
            own[f"{at}nextn.{name}.weight"] = norm.weight.numpy() + 1

        def edit(tensors):
            for name in [name for name in tensors if alone and name.startswith("blk.")]:
                del tensors[name]
            tensors |= own

        settings = {
            "block_count": config.num_hidden_layers + 1,
            "nextn_predict_layers": 1,
            "attention.recurrent_layers": [
                kind == "linear_attention" for kind in [*config.layer_types, "full_attention"]
            ],
        }
        edit_gguf(save_gguf(self.trunk, scratch), path, settings, edit)
        return path
