// How a team goes from one tile to the next.
//
// The tensor cores rest meanwhile, and each read of local memory that depends on another adds to that. So the
// warp that fetches a job gathers what the teams need first into a brief, which they read in one go.
#include "nvidia/signals.cl"

enum { NO_ROWS = 5, NO_JOB };  // shapes, after those in teams.cl

typedef struct {
    uint n, tile;  // the work-group's nth job, and the tile in that
    uint trays;    // tiles laid on the tray so far
    uint id;       // the work-item's
    Brief brief;
} Turn;

INLINE void write_brief(local Brief *to, const local Job *job, const local Layer *layers, uint team) {
    const local Layer *layer = layers + max(job->layer, 0);
    const Brief brief = {
        operands_of(layer->source + !job->first_steps, team), layer->tray[team], job->layer,
        job->layer < 0 ? NO_JOB : team < job->teams ? job->shape : NO_ROWS,
        job->tiles, job->steps, job->first_steps, layer->parameter_rows};
    *to = brief;
}

INLINE void read_brief(local Shared *shared, Turn *turn, uint team) {
    AWAIT(shared->posted, turn->n);
    turn->brief = shared->briefs[turn->n % QUEUE][team];
}

INLINE void next_turn(local Shared *shared, Turn *turn, uint team) {
    const bool last = turn->tile + 1 == turn->brief.tiles;
    turn->n += last, turn->tile = last ? 0 : turn->tile + 1;
    read_brief(shared, turn, team);
}

// After a job's last tile, tells the publisher.
INLINE void end_turn(local Shared *shared, const Turn *turn, uint lane) {
    sync_warp();
    WARP_ARRIVES(shared->done, turn->n, lane | turn->tile + 1 ^ turn->brief.tiles);
}
