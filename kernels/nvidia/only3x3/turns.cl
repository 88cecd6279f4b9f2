// How a consumer goes from one tile to the next.
//
// The tensor cores rest meanwhile, and each read of local memory that depends on another adds to that. So the
// warp that fetches a job gathers what the consumers need first into a tile descriptor, which they read in one go.
#include "nvidia/only3x3/signals.cl"

enum { NO_ROWS = 5, NO_JOB };  // shapes, after those in consumers.cl

typedef struct {
    uint n, tile;  // the work-group's nth job, and the tile in that
    uint staged;   // tiles put in the staging buffer so far
    uint id;       // the work-item's
    TileDescriptor tile_desc;
} Turn;

INLINE void write_tile_desc(local TileDescriptor *to, const local Job *job, const local Layer *layers, uint consumer) {
    const local Layer *layer = layers + max(job->layer, 0);
    const TileDescriptor tile_desc = {
        operands_of(layer->source + !job->first_steps, consumer), layer->staging[consumer], job->layer,
        job->layer < 0 ? NO_JOB : consumer < job->consumers ? job->shape : NO_ROWS,
        job->tiles, job->steps, job->first_steps, layer->parameter_rows};
    *to = tile_desc;
}

INLINE void read_tile_desc(local Shared *shared, Turn *turn, uint consumer) {
    AWAIT(shared->posted, turn->n);
    turn->tile_desc = shared->tile_descs[turn->n % QUEUE][consumer];
}

INLINE void next_turn(local Shared *shared, Turn *turn, uint consumer) {
    const bool last = turn->tile + 1 == turn->tile_desc.tiles;
    turn->n += last, turn->tile = last ? 0 : turn->tile + 1;
    read_tile_desc(shared, turn, consumer);
}

// After a job's last tile, tells the publisher.
INLINE void end_turn(local Shared *shared, const Turn *turn, uint lane) {
    sync_warp();
    WARP_ARRIVES(shared->done, turn->n, lane | turn->tile + 1 ^ turn->tile_desc.tiles);
}
