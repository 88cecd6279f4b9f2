// The two consumer warp groups that multiply, and the shapes of tile that they know: TILE_SHAPES on the host.
#include "nvidia/only3x3/turns.cl"
#include "nvidia/only3x3/wgmma.cl"
#include "nvidia/only3x3/mma.cl"

#define PATCHES 1
#define OUTPUTS 32
#include "nvidia/only3x3/shaped/tile.cl"
#define PATCHES 2
#define OUTPUTS 32
#include "nvidia/only3x3/shaped/tile.cl"
#define PATCHES 4
#define OUTPUTS 32
#include "nvidia/only3x3/shaped/tile.cl"
#define PATCHES 1
#define OUTPUTS 64
#include "nvidia/only3x3/shaped/tile.cl"
#define PATCHES 2
#define OUTPUTS 64
#include "nvidia/only3x3/shaped/tile.cl"

// For a consumer whose rows lie below the last image.
INLINE void skip_tile(local Shared *shared, Turn *turn, Ring *ring, uint consumer, uint lane) {
    const local Layer *layer = shared->layers + turn->tile_desc.layer;
    ROLLED for (uint step = 0; step < turn->tile_desc.steps; step++, ring->step++) {
        next_stage(ring, stage_bytes(layer, step >= turn->tile_desc.first_steps));
        AWAIT(shared->full, ring->step);
        sync_warp();
        WARP_ARRIVES(shared->empty, ring->step, lane);
    }
    end_turn(shared, turn, lane);
    next_turn(shared, turn, consumer);
}

INLINE void compute_jobs(local Shared *shared, global uint *state, uint id, uint warp, uint lane) {
    Ring ring = {0};
    Turn turn = {.id = id};
    read_tile_desc(shared, &turn, warp / 4);
    ROLLED for (;;)
        switch (turn.tile_desc.shape) {
#define SHAPE(index, name) case index: compute_tile##name(shared, &turn, &ring, state, warp, lane); break
            SHAPE(0, 1x32); SHAPE(1, 2x32); SHAPE(2, 4x32); SHAPE(3, 1x64); SHAPE(4, 2x64);
            case NO_ROWS: skip_tile(shared, &turn, &ring, warp / 4, lane); break;
            default: return;
        }
}
