// What the host tells the general kernel. families/nvidia/general/records.py has the same.
//
// A plane is one block of 8 channels. A chunk is the input channels of one matrix product: two planes in fp16, one
// in fp32. Offsets in local memory and in the weights count units of 16 bytes.
//
// A job names a record, which is copied to local memory: cards of 128 bytes, then tables of taps. The cards are a
// Layer, a Layout, the prologues and the segments. Each starts with two addresses, which the host gives as a
// buffer's number << 56, plus an offset.
#include "activation.cl"

// In a convolution two warp groups multiply, one loads, and one prepares what is loaded. In fp32 the first two need
// more registers, so the third does the work of the fourth too.
#define WARP_GROUP 128
#define CONSUMERS (2 * WARP_GROUP)
#define THREADS ((3 + HALF) * WARP_GROUP)
#define PIXEL_BYTES (HALF ? 16 : 32)  // of a plane
#define CARD __attribute__((aligned(128)))
#define MOST_ROWS 16  // of a tile
#define MOST_STAGES 6
#define MOST_TILES 16  // in a job
#define BUFFERS 16

enum { CONVOLUTION = 1, MAP, SUM, NORM, DENSE, RELAY, IMPORT, DELIVER };

typedef struct {
    uint record;
    ushort record_size, cards;
    uint waits, wait_count;  // pairs of a counter and the count that it must reach
    uint counter;            // which it adds one to
    uint image, sample;      // of the output: counted through the batch; the image or volume that this lies in
    int slice;               // of the sources, within the sample, at depth offset 0
    uint first, count;       // tiles, row by row; in other kinds of job, rows or values
    uint spare;
    uint plane, source_plane;
    uint weights;
    uint partials, partials_counter;  // of a tile whose input channels several jobs share
} __attribute__((aligned(16))) Job;

// Where the sums and the sums of squares of a tensor's channels are added up. See statistics.cl.
typedef struct {
    uint at;  // word of the state; or 0, if there are none
    uint channels;
    float quantum[2];
} Totals;

enum { SLOPES = 1, ACTIVATES = 2, RESCALES = 4, POOLS = 8, SUMS_UP = 16 };

typedef struct {
    uint start, slot_size, slots;
    uint reloads;  // the stages of a job that load weights; later ones find theirs in the slot
} __attribute__((aligned(16))) Ring;

typedef struct {
    ulong output, pooled;
    uint kind, segments, prologues, stages;  // the last: of one tile
    uint height, width, pixels, planes;      // of the output; `pixels` are of a whole plane
    Ring ring;
    // A point of the grid is `phases_y` by `phases_x` pixels of the output.
    ushort phases_y, phases_x, tile_height, tile_width;
    uint tiles_across;
    uint second_weights;  // from the first warp group's weights to the second's; or 0, if it has other pixels instead
    Activation activation;  // beyond each channel's slope
    uint steps;             // of the epilogue
    Totals totals;
    uint channels, splits, split;
} CARD Layer;

// What each half of a warp writes.
typedef struct {
    ushort plane;
    uchar y, x;  // its phase. In a map: its turn among those that share its plane, and their number.
} Slot;

typedef struct {
    ulong partials, unused;
    Slot slots[16];
    ushort merged[16];  // for the first slot of each plane, a bit for each of that plane's slots
} CARD Layout;

enum { CONSTANT, FROM_SCALING, FROM_TOTALS };

// How to work out the scale, shift and slope with which a source's channels are read.
typedef struct {
    ulong scaling, constants;  // the second: the coefficients, were the scaling 1 and 0
    uint kind, channels, group, coefficients;
    Totals totals;
    double share;  // 1 / the values in a group
    float epsilon;
    uint per_group;    // 2^31 / group, rounded up
    uint first, stop;  // the planes that the job reads
} CARD Prologue;

// Where a warp group finds its matrices in a stage. A tap is the offsets of its weights and of its pixels, each with
// the step to its second 16 bytes of channels << 16.
typedef struct { uint weights, pixels, count, last_count; } __attribute__((aligned(16))) Operands;

// How a warp group shares a halo. A thread has 16 bytes of one column of one plane, in every few rows.
typedef struct {
    uint passes;
    uint step;  // in the stage, in bytes
    int y_step;
    uint row_bytes;
} __attribute__((aligned(16))) Sharing;

// Some taps on some chunks of one source, in two cards. The halo's pixel (r, c) is the source's row
// grid_y * stride_y + top + r * step_y, and so for columns.
typedef struct {
    ulong tensor, unused;
    uint height, width, pixels, planes;
    int stride_y, stride_x, top, left;
    int step_y, step_x, reach;  // the last: from the halo's top to just below it
    uint doubled;               // each column is read twice
    Operands operands[2];
    Sharing sharing;
    uint spare[4];
    ulong stage_bytes;  // from a stage's planes in the tensor to the next stage's
    uint stage_planes, stages;
    uint taps, row;     // where their table is; from one row of the tile to the next
    uint coefficients;  // or 0, with no prologue
    uint region;        // the size of a plane's halo
    uint weights, halo_size, stage_size, last_size;  // where they start, in the job's and in a stage; their sizes
    int front, slices;  // its depth offset, and the slices in a sample
    uint plane;         // its first
    uint on_output;     // that and the image follow the output's, and not the sources'
    uint chunk_size;
    uint shares;  // a table. For each pixel: its place in the stage, its row << 14, column << 19 and plane << 26; or -1
} CARD Segment;

typedef struct {
    Job jobs[2];  // the present one and the next
    ulong full[MOST_STAGES], ready[MOST_STAGES], empty[MOST_STAGES];  // a stage is loaded; prepared; multiplied
    uint set;  // the word at which this run's counters and totals start
    uint job_count;
    ulong first_job;
    ulong buffers[BUFFERS];
    int2 tiles[MOST_TILES];  // the left and top of each of the job's
} __attribute__((aligned(128))) Header;

#define PARAMETERS 40              // where they lie: (bias, slope, scale, shift) for 2 x 64 rows of weights
#define TOTALS (PARAMETERS + 128)  // a double for each consumer
#define RECORD (TOTALS + 128)

// What every kind of job is given.
typedef struct {
    local uint4 *memory;
    const global uint4 *tables, *weights;
    global uint *state;
    uint id, warp;
    uint turn;    // which of the header's jobs is the present one
    uint phases;  // a bit for each slot's `full` and `empty`, and 8 bits higher for its `ready`
} Worker;

#define HEADER(w) ((local Header *)(w)->memory)
#define JOB(w) (HEADER(w)->jobs + (w)->turn)
#define LAYER(w) ((const local Layer *)((w)->memory + RECORD))
#define LAYOUT(w) ((const local Layout *)((w)->memory + RECORD + 8))
#define PROLOGUES(w) ((const local Prologue *)((w)->memory + RECORD + 16))
#define SEGMENTS(w) ((const local Segment *)(PROLOGUES(w) + LAYER(w)->prologues))
#define STATE(w) ((w)->state + HEADER(w)->set)

#define ROLLED _Pragma("unroll 1")
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)
typedef union { float8 all; float4 half_[2]; float at[8]; } Plane;
