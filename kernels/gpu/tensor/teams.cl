// The two teams that multiply, and the shapes of tile that they know: TILE_SHAPES on the host.
#include "gpu/tensor/wgmma.cl"
#include "gpu/tensor/mma.cl"

#define PATCHES 1
#define OUTPUTS 32
#include "gpu/tensor/shaped/job.cl"
#define PATCHES 2
#define OUTPUTS 32
#include "gpu/tensor/shaped/job.cl"
#define PATCHES 4
#define OUTPUTS 32
#include "gpu/tensor/shaped/job.cl"
#define PATCHES 1
#define OUTPUTS 64
#include "gpu/tensor/shaped/job.cl"
#define PATCHES 2
#define OUTPUTS 64
#include "gpu/tensor/shaped/job.cl"
#if WGMMA && HALF
#define PATCHES 2
#define OUTPUTS 128
#include "gpu/tensor/shaped/job.cl"
#endif

// For a team whose rows lie below the last image.
INLINE void skip_job(local Shared *shared, const Job *job, Ring *ring, uint lane) {
    const local Layer *layer = shared->layers + job->layer;
    ROLLED for (uint part = 0; part < 2 * job->tiles; part++) {
        const uint2 chunks = chunks_of(job, layer, part % 2);
        const uint bytes = stage_bytes(layer, part % 2);
        ROLLED for (uint chunk = chunks.x; chunk < chunks.y; chunk++, ring->step++) {
            next_stage(ring, bytes);
            AWAIT(shared->full, ring->step);
            sync_warp();
            WARP_ARRIVES(shared->empty, ring->step, lane);
        }
    }
}

INLINE void compute_jobs(local Shared *shared, global uint *state, uint warp, uint lane) {
    Ring ring = {0};
    Job job;
    ROLLED for (uint n = 0; next_job(shared, n, &job); n++) {
        switch (warp / 4 < job.teams ? job.shape : 6) {
#define SHAPE(index, name) case index: compute_job##name(shared, n, &job, &ring, state, warp, lane); break
            SHAPE(0, 1x32); SHAPE(1, 2x32); SHAPE(2, 4x32); SHAPE(3, 1x64); SHAPE(4, 2x64);
#if WGMMA && HALF
            SHAPE(5, 2x128);
#endif
            case 6: skip_job(shared, &job, &ring, lane); break;
            default: __builtin_unreachable();
        }
        sync_warp();
        WARP_ARRIVES(shared->done, n, lane);
    }
}
