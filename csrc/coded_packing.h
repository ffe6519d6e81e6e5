// Moves codes and scales into the coded layouts of layout.h. It only rearranges bits, so it needs no vector code.
#pragma once

#include "kernels.h"

namespace paceline {

// The bytes of the whole blocks that hold one output's first `inputs` weights in a checkpoint.
size_t coded_row_bytes(Format format, int inputs);

// Packs one output from its blocks. backends/coded_formats.py describes the blocks of each format.
void pack_coded_row(const PackedMatrix& matrix, int packed_row, const uint8_t* blocks);

// Packs one output's chunk, from `lane` of what the quantizer made.
void pack_quantized_chunk(const PackedMatrix& matrix, int packed_row, int first_input, const KQuantPanel& panel,
                          int lane);

}  // namespace paceline
