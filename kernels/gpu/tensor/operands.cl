// What a team multiplies, and how it holds its sums.
//
// A team sums `patches` patches of 8x8 pixels by `outputs` channels. Warp w has rows 2w and 2w + 1 of each
// patch, and lane l column l / 4. The host orders each 32 outputs so that lane l gets plane l % 4 whole.
//
// An upsampled source has two rows of taps, not three: two of the three rows that an output meets are the
// same row of the source, so the host adds their weights. Which two depends on whether the output row is
// even, so there the teams take alternate rows, each with weights of its own.
#include "gpu/tensor/signals.cl"

#define MAX_PATCHES 4
#define MAX_SUMS (WGMMA && HALF ? 128 : 64)
#define SUM(patch, row, group, channel) sums[(patch) * (outputs / 2) + 16 * (group) + 4 * ((channel) / 2) + 2 * (row) + (channel) % 2]

// A team's patch i lies at (i & 1) * step[0] + (i >> 1) * step[1].
#define OFFSET_OF(i, step) (((i) & 1 ? (step)[0] : 0) + ((i) & 2 ? (step)[1] : 0))

typedef struct {
    Start start;
    Steps steps;
} Operands;

INLINE Operands operands_of(const local Source *source, uint team) {
    const Operands o = {source->start[team], source->steps};
    return o;
}
