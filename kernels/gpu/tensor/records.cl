// What the host tells the tensor-core kernel. unetcl/backends/opencl/tensor/schedule.py writes these.
//
// A batch is tiled as one tall image, `period` rows to an image, with zero rows in between, so that small
// maps still fill their tiles. A plane is one block of 8 channels. A chunk is the input channels of one
// matrix product: 16 in fp16, 8 in fp32.
#include "common.cl"

#define ROLLED _Pragma("unroll 1")
#define MAX_LAYERS 32
#define PARAMETER_BYTES 2048  // a job's biases, scales, shifts and head weights
#define IMPORT_BYTES 4096     // of pixels that are imported together

enum { JOB_TICKET = 0, PIXEL_TICKET = 32, ARRIVED = 64, PARCEL_TICKET = 96 };  // words of the state, a cache line apart

typedef struct {
    uint height, width, period;
    uint per_period;  // 2^32 / period, rounded up
} Rows;

typedef struct {
    Rows rows;
    uint upsampled, planes, chunks;
    uint halo_pixels, halo_bytes;  // the tile's input; the weights follow it in a stage
    uint weights;                  // where they start, in 16 bytes
    uint group_bytes;              // one chunk's weights for 8 outputs
    uint unused;
} Source;

enum { FIRST_SOURCE, SECOND_SOURCE, RESIDUAL, OUTPUT, POOLED, ADDRESSES };

typedef struct {
    ulong address[ADDRESSES];  // from the host: a kernel argument's number << 56, plus an offset; or 0
    uint lead;      // stages before a job's end at which the next job is sent for
    uint unused;
    Source source[2];
    Rows rows;
    uint per_half_period;          // for the pooled output
    uint batch, planes;
    uint groups;                   // of 8 outputs, padded to a multiple of 4
    uint patches, across, outputs; // a tile: each team's 8x8 patches, how many lie side by side, and its channels
    uint per_pitch;                // 2^16 / the halo's width, rounded up
    uint interleaved;              // the teams take alternate rows, not the upper and lower half
    uint splits;                   // jobs that share a tile's input channels
    uint parameters;               // where they start, in 16 bytes: [32 outputs][parameter_rows][32]
    uint parameter_rows;           // bias; scale and shift with `after`; each head's weights, then their biases
    uint after, heads;
    float slope;                   // below zero: 0 is ReLU, 1 is no activation
    uint expected[3];              // a finished band's count, in the layers that write the sources and the residual
} __attribute__((aligned(16))) Layer;

typedef struct {
    int layer;  // -1 when there are no more
    uint left, top, tiles, first_output;
    uint first_chunk, stop_chunk, split;
    uint parked;   // with splits: the word of the state where this tile's partial sums start
    uint counter;  // counts the finished tiles of its band: its row of tiles
    struct { uint first, count; } waits[3];
} Job;

// The chunks of one source that a job multiplies.
INLINE uint2 chunks_of(const Job *job, const local Layer *layer, int source) {
    const uint before = source ? layer->source[0].chunks : 0, after = before + layer->source[source].chunks;
    return (uint2)(clamp(job->first_chunk, before, after), clamp(job->stop_chunk, before, after)) - before;
}

INLINE uint stage_bytes(const local Layer *layer, int source) {
    return layer->source[source].halo_bytes + layer->source[source].group_bytes * (layer->outputs / 8);
}

// The pixel at a row of the tall image and a column, counted through the batch; or -1 in the padding.
INLINE int pixel_at(Rows rows, uint batch, uint row, uint x) {
    const uint image = mul_hi(row, rows.per_period), y = row - image * rows.period;
    return image < batch && y < rows.height && x < rows.width ? (image * rows.height + y) * rows.width + x : -1;
}
