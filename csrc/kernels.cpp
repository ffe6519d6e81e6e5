// Compiled once per instruction set, with PACELINE_ISA set to its name. Everything but the table has internal
// linkage and avoids the standard library, so no wide instruction can leak into code that other CPUs run.
#include "kernels.h"

#include "noise.h"

#define PACELINE_QUOTE_(text) #text
#define PACELINE_QUOTE(text) PACELINE_QUOTE_(text)

// clang-format off
#include PACELINE_QUOTE(simd/PACELINE_ISA.h)
#include "kernels/elementwise.h"
#include "kernels/packing.h"
#include "kernels/k_quant.h"
#include "kernels/tile.h"
#include "kernels/coded.h"
#include "kernels/lora.h"
#include "kernels/linear.h"
#include "kernels/attention.h"
#include "kernels/summaries.h"
#include "kernels/int8_attention.h"
#include "kernels/delta_rule.h"
#include "kernels/sampling.h"
// clang-format on

namespace paceline::isa {

extern const Kernels PACELINE_TABLE;
const Kernels PACELINE_TABLE{
    PACELINE_QUOTE(PACELINE_ISA),
    pack_row,
    quantize_k,
    unpack_row,
    unpack_coded_row,
    rms_norm,
    prepare_row,
    prepare_coded_row,
    linear,
    shrink,
    gate,
    soft_cap,
    rotate,
    {write_kv, [](AttentionArgs&, int) {}, score_slots, weigh_query, mix_columns, summarize, score_summaries},
    {write_int8_kv, quantize_query, score_int8_slots, weigh_int8_query, mix_int8_columns, summarize_int8,
     score_int8_summaries},
    write_inputs,
    delta_rule,
    {peak_logit, tokens_at_least, tokens_that_may_win, total_mass},
};

}  // namespace paceline::isa
