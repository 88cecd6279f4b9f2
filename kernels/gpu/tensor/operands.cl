// Where a team finds its matrices in a stage, in units of 16 bytes, and how it holds its sums.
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

// A team's patches in the tile: patch i lies at (i & 1) * step[0] + (i >> 1) * step[1].
typedef struct { uint2 step[2]; } Patches;
#define OFFSET_OF(i, step) (((i) & 1 ? (step)[0] : 0) + ((i) & 2 ? (step)[1] : 0))

// `spacing` is 2 where a team takes every other row.
INLINE Patches patches_of(const local Layer *layer, uint spacing) {
    const uint2 down = (uint2)(0, 8 * spacing);
    const Patches p = {{layer->across > 1 ? (uint2)(8, 0) : down, layer->across > 2 ? (uint2)(16, 0) : down}};
    return p;
}

// The team's first row in the tile.
INLINE uint team_offset(const local Layer *layer, uint team) {
    return team * (layer->interleaved ? 1 : 8 * layer->patches >> (layer->across / 2));  // across is 1, 2 or 4
}

typedef struct {
    uint first, step[2];  // the first tap's top left pixel; from patch to patch
    uint row_step;        // from one row of a patch to the next
    uint pitch, plane;    // from one row of taps to the next; from one plane to the next
    uint tap_rows;
    uint weights, group;  // the team's first tap; from 8 outputs to the next
    uint bytes;           // of the stage
} Operands;

INLINE Operands operands_of(const local Layer *layer, int index, uint team) {
    const local Source *source = layer->source + index;
    const uint pitch = 8 * layer->across + 2, spacing = 1 + (layer->interleaved & ~source->upsampled);
    const Patches p = patches_of(layer, spacing);
    const Operands o = {
        team_offset(layer, team) * pitch,
        {p.step[0].y * pitch + p.step[0].x, p.step[1].y * pitch + p.step[1].x},
        spacing * pitch,
        pitch, source->halo_pixels,
        3 - source->upsampled,
        source->halo_bytes / 16 + source->upsampled * team * 6 * 16, source->group_bytes / 16,
        stage_bytes(layer, index),
    };
    return o;
}
