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

typedef struct {
    uint patch[MAX_PATCHES];  // the first tap's top left pixel
    uint row_step;            // from one row of a patch to the next
    uint pitch, plane;        // from one row of taps to the next; from one plane to the next
    uint tap_rows;
    uint weights, group;      // the team's first tap; from 8 outputs to the next
} Operands;

// The top left pixel of a team's patch in the tile, if rows are `spacing` apart and the teams `offset`.
INLINE uint2 patch_origin(uint across, uint patch, uint spacing, uint offset) {
    const uint row = patch >> (across / 2);  // across is 1, 2 or 4
    return (uint2)(8 * (patch - row * across), 8 * spacing * row + offset);
}

INLINE uint team_offset(const local Layer *layer, uint team) {
    return team * (layer->interleaved ? 1 : 8 * layer->patches >> (layer->across / 2));
}

INLINE Operands operands_of(const local Layer *layer, int index, uint team, const int patches) {
    const local Source *source = layer->source + index;
    const uint pitch = 8 * layer->across + 2, spacing = 1 + (layer->interleaved && !source->upsampled);
    Operands o;
    UNROLL for (int i = 0; i < MAX_PATCHES; i++) if (i < patches) {
        const uint2 origin = patch_origin(layer->across, i, spacing, team_offset(layer, team));
        o.patch[i] = from_lane(origin.y * pitch + origin.x, 0);
    }
    o.row_step = from_lane(spacing * pitch, 0);
    o.pitch = from_lane(pitch, 0);
    o.plane = from_lane(source->halo_pixels, 0);
    o.tap_rows = from_lane(3 - source->upsampled, 0);
    o.weights = from_lane(source->halo_bytes / 16 + source->upsampled * team * 6 * 16, 0);
    o.group = from_lane(source->group_bytes / 16, 0);
    return o;
}
