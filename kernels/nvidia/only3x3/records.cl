// What the host tells the 3x3 kernel. unetcl/backends/opencl/families/nvidia/only3x3/records.py has the same.
//
// A batch is tiled as one tall image, `period` rows to an image, with zero rows in between, so that small
// maps still fill their tiles. A plane is one block of 8 channels. A chunk is the input channels of one
// matrix product: 16 in fp16, 8 in fp32.
//
// The tensor cores rest while a consumer works out what to do next, so the host works out all that it can.
#include "common.cl"

#define ROLLED _Pragma("unroll 1")
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)
#define PIXEL_BYTES (HALF ? 16 : 32)  // of a plane
#define MAX_LAYERS 32
#define PARAMETER_BYTES 2048  // a job's biases, scales, shifts and head weights
#define IMPORT_BYTES 4096     // of pixels that are imported together

enum { JOB_TICKET = 0, PIXEL_TICKET = 32, ARRIVED = 64, PARCEL_TICKET = 96 };  // words of the state, a cache line apart

typedef struct {
    uint height, width, period;
    uint per_period;  // 2^32 / period, rounded up
} Rows;

// How a plane's pixels lie in memory: in plain rows, or in strips. See staging.cl.
typedef struct {
    uint period;  // rows from one image to the next
    uint pitch;   // pixels from one row to the next
    uint strip;   // from one strip of `pitch` columns to the next, or 0
    uint pixels;  // from one plane to the next
} __attribute__((aligned(16))) Order;

// Where a consumer finds its matrices in a stage, in units of 16 bytes. See operands.cl.
typedef struct {
    uint first, weights;  // the first tap's top left pixel, and its weights
    uint bytes;           // of the stage
    uint tap_rows;
} __attribute__((aligned(16))) Start;

typedef struct {
    uint patch[2];  // see OFFSET_OF
    uint row;       // of a patch
    uint channels;  // from a product's first 16 bytes of channels to its second
    uint taps;      // from one row of taps to the next
    uint group;     // from 8 outputs' weights to the next
    uint plane;     // the pixels of the halo
    uint pitch;     // and those of one of its rows
} __attribute__((aligned(16))) Steps;

typedef struct {
    Start start[2];  // of each consumer. The first's weights follow the halo.
    Steps steps;
    Rows rows;
    Order order;
    uint upsampled, planes, chunks;
    uint weights;  // where they start, in 16 bytes
} ConvInput;

typedef struct {
    Start start;
    Steps steps;
} Operands;

INLINE Operands operands_of(const local ConvInput *source, uint consumer) {
    const Operands o = {source->start[consumer], source->steps};
    return o;
}

// How the consumers' sums lie in the output.
typedef struct {
    Rows rows;
    uint batch, planes;
    uint pixels, strip;     // as in Order
    uint consumer_rows;     // from the first consumer's first row to the second's
    uint spacing;           // of a consumer's rows: 2 where the consumers take alternate ones
    uint warp_rows;         // from a warp's first row to the next warp's
    uint tile_width;
    uint2 patch[2];         // columns and rows; see OFFSET_OF
} __attribute__((aligned(16))) Grid;

// How a consumer's sums lie in the staging buffer. Each step has pixels of the tile in its low half, and of the
// pool in its high one.
typedef struct {
    uint tensors;  // 0 if the layer does not use the staging buffer, 2 if it pools
    uint first, warp, row, patch[2];
} __attribute__((aligned(8))) StagingSteps;

enum { OUTPUT, POOLED, FIRST_SOURCE, SECOND_SOURCE, RESIDUAL, ADDRESSES };

typedef struct {
    ulong address[ADDRESSES];  // from the host: a kernel argument's number << 56, plus an offset; or 0
    uint lead;                 // stages before a job's end at which the next job is sent for
    uint splits;               // jobs that share a tile's input channels
    ConvInput source[2];
    Grid grid;
    StagingSteps staging[2];
    uint groups;          // of 8 columns of weights, padded to a multiple of 4
    ushort outputs;       // of a tile
    ushort columns;       // of weights for each output: 2 with paired rows
    uint per_pitch;       // 2^16 / the halo's width, rounded up
    uint parameters;      // where they start, in 16 bytes: [32 outputs][parameter_rows][32]
    uint parameter_rows;  // bias; scale and shift with `after`; each head's weights, then their biases
    uint after, heads;
    float slope;          // below zero: 0 is ReLU, 1 is no activation
    uint expected[3];     // a finished band's count, in the layers that write the sources and the residual
    ushort only_relu;     // follows the sums, and perhaps a pool
    ushort evict_first;   // its weights are the first to leave the L2 cache
} Layer;

typedef struct {
    int layer;   // -1 when there are no more
    uint shape;  // of its tiles: an index into TILE_SHAPES on the host
    uint consumers;  // 1 if the second's rows lie below the last image
    uint tiles;
    uint steps, first_steps;  // stages in a tile, and how many are of the first source
    uint split;
    int line;  // of the batch, at `top`, if all the band's rows are of one image; else -1
    uint left;
    int top;  // the first band may start above the image
    uint first_output, first_chunk;
    uint partials;  // the word of the state where this tile's split-K partials start
    uint counter;   // counts the finished tiles of its band: its row of tiles
    struct { uint first, count; } waits[3];
} __attribute__((aligned(16))) Job;

// What a consumer needs to begin a tile. See turns.cl.
typedef struct {
    Operands operands;  // of the first stage
    StagingSteps staging;
    uint layer, shape, tiles, steps, first_steps, parameter_rows;
} TileDescriptor;

// The chunks of one source that a job multiplies.
INLINE uint2 chunks_of(const Job *job, const local Layer *layer, int source) {
    const uint first = source ? job->first_chunk + job->first_steps - layer->source[0].chunks : job->first_chunk;
    return (uint2)(first, first + (source ? job->steps - job->first_steps : job->first_steps));
}

INLINE uint stage_bytes(const local Layer *layer, int source) { return layer->source[source].start[0].bytes; }

// A row of the tall image, counted with `period` rows to an image instead; or -1 in the padding.
INLINE int line_at(Rows rows, uint batch, uint row, uint period) {
    const uint image = mul_hi(row, rows.per_period), y = row - image * rows.period;
    return (image < batch) & (y < rows.height) ? image * period + y : -1;
}

// A pixel, counted through the batch; or -1 in the padding.
INLINE int pixel_at(int line, uint x, uint width) { return (line >= 0) & (x < width) ? line * width + x : -1; }
