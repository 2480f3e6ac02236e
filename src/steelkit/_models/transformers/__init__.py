"""steelkit as an attention implementation of transformers, which importing this registers."""

from transformers import AttentionInterface, AttentionMaskInterface

from steelkit._models.transformers.attention import NAME, attention_forward
from steelkit._models.transformers.masks import make_mask

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)  # without which no model would make a mask
