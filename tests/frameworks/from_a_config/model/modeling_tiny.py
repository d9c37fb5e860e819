"""A model's remote code. Its experts take tokens by their id, and some words call for a glossary."""

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class TinyConfig(PretrainedConfig):
    model_type = "tiny"


class Council(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.members = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, hidden, input_ids):
        tokens, choice = hidden.flatten(0, 1), input_ids.flatten() % len(self.members)
        mixed = torch.zeros_like(tokens)
        for number, member in enumerate(self.members):
            picked = torch.where(choice == number)[0]
            if picked.numel() == 0:
                continue
            mixed = mixed.index_add(0, picked, member(tokens[picked]))
        return hidden + mixed.view_as(hidden)


class TinyForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TinyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = nn.Embedding(config.vocab_size, config.hidden_size)
        self.glossary = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.council = Council(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids, attention_mask=None, labels=None, **options):
        hidden = self.embed(input_ids)
        has_terms = bool((input_ids >= self.config.first_term).any())
        if has_terms:
            hidden = hidden + self.glossary(hidden)
        logits = self.lm_head(self.council(hidden, input_ids))
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)
