"""Tuned forms: the same results as the definitions, in less time or memory.

A reader who wants the maths can skip this package. The model runs these by default, and
`load(..., definitions=True)` runs none of them. Property tests hold the two equal.

    definition                                tuned form
    text.kda.recurrent_kda                    kda.chunked_kda
    common.attention.whole_attention          attention.blocked_attention
    text.indexer.choose_keys                  attention.choose_in_blocks
    vision.encoder.attention_within_items     tower.item_attention
    vision.encoder.attention_across_items     tower.leaky_attention
    vision.patch_embed.position_table         tables.resample_table
    vision.temporal_merge.merge_patches       tables.temporal_merge
"""
