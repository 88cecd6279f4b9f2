// What the host tells the general kernel. families/nvidia/general/records.py has the same.
//
// A plane is one block of 8 channels. A chunk is the input channels of one matrix product: two planes in fp16, one
// in fp32. Offsets in local memory and in the weights count units of 16 bytes.
//
// A job names a record, which is copied to local memory: cards of 128 bytes, then tables of taps. The cards are a
// Layer, a Layout, the prologues and the segments. Each starts with two addresses, which the host gives as a
// buffer's number << 56, plus an offset.
#include "activation.cl"

// Two warp groups are consumers, which multiply. The others are producers, which load and prepare. In fp32 the
// consumers need more registers, which leaves room for only one more.
#define WARP_GROUP 128
#define CONSUMERS (2 * WARP_GROUP)
#define PRODUCERS ((1 + HALF) * WARP_GROUP)
#define THREADS (CONSUMERS + PRODUCERS)
#define PIXEL_BYTES (HALF ? 16 : 32)  // of a plane
#define CARD __attribute__((aligned(128)))
#define MOST_ROWS 16  // of a tile
#define MOST_STAGES 6
#define MOST_TILES 16  // in a job
#define BUFFERS 16

enum { TO_PRODUCERS = 3, TO_FIRST, TO_SECOND };  // barriers
enum { CONVOLUTION = 1, MAP, SUM, NORM, DENSE, RELAY, IMPORT, DELIVER };

typedef struct {
    uint record;
    ushort record_size, cards;
    uint waits, wait_count;  // pairs of a counter and the count that it must reach
    uint counter;            // which it adds one to
    uint image, sample;      // of the output: counted through the batch; the image or volume that this lies in
    int slice;               // of the grid, within the sample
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

enum { SLOPES = 1, ACTIVATES = 2, RESCALES = 4, POOLS = 8, SUMS_UP = 16, RECTIFIES = 32 };

typedef struct {
    uint start, slot_size;
    ushort slots, early;  // the second: stages whose weights are loaded before the inputs are there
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
    uint second_weights;  // from the first consumer warp group's weights to the second's
    Activation activation;  // beyond each channel's slope
    uint steps;             // of the epilogue
    Totals totals;
    uint channels, splits, split;
    // Where the second consumer warp group's results lie in the tile. If they are lower, the two multiply alternate
    // stages of the whole tile.
    uchar second_x, second_y;
    uchar turns;  // 2 if the producer warp groups take alternate stages; 1 if they share each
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

// How producers share a halo. A thread has 16 bytes of one column of one plane, in every few rows.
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
    uint slice_step;  // from one slice of the grid to the next
    uint spare[3];
    ulong stage_bytes;  // from a stage's planes in the tensor to the next stage's
    uint stage_planes, stages;
    uint taps, row;     // where their table is in the record; from one row of the tile to the next
    uint coefficients;  // or 0, with no prologue
    uint region;        // the size of a plane's halo
    uint weights, halo_size, stage_size, last_size;  // where they start, in the job's and in a stage; their sizes
    int front, slices;  // its depth offset, and the slices in a sample
    uint plane;         // its first
    uint on_output;     // that follows the output's, and not the sources'
    uint chunk_size;
    uint shares;  // a table. For each pixel: its place in the stage, its row << 14, column << 19 and plane << 26; or -1
} CARD Segment;

// A stage is loaded; prepared; multiplied. The first two come again, for producers that take turns.
enum { FULL, READY, EMPTY = 4, BARRIER_SETS };

typedef struct {
    Job next;
    ulong barriers[BARRIER_SETS][MOST_STAGES];
    uint phases;  // a bit for each of those, after the last convolution
    uint context;  // the address of the one that the consumers take next
    uint set;  // the word at which this run's counters and totals start
    uint job_count;
    ulong first_job;
    ulong buffers[BUFFERS];
} __attribute__((aligned(128))) Header;

// All that is known of a job. Its record follows.
typedef struct {
    Job job;
    int2 tiles[MOST_TILES];  // the left and top of each
    uint phases;             // of the barriers, at the start
    float4 parameters[128];  // (bias, slope, scale, shift) for 2 x 64 rows of weights
} __attribute__((aligned(128))) Context;

// Local memory has the header, a double for each consumer, two contexts with records of up to SMALL_RECORD units,
// and then the workspace. A larger record has its context there.
#define TOTALS (sizeof(Header) / 16)
#define CONTEXTS (TOTALS + CONSUMERS / 2)
#define CONTEXT_SIZE (sizeof(Context) / 16 + SMALL_RECORD)
#define WORKSPACE (CONTEXTS + 2 * CONTEXT_SIZE)

// What every kind of job is given.
typedef struct {
    local uint4 *memory;
    const global uint4 *tables, *weights;
    global uint *state;
    uint id, warp;
    local Context *context;
} Worker;

#define HEADER(w) ((local Header *)(w)->memory)
#define JOB(w) (&(w)->context->job)
#define RECORD(w) ((local uint4 *)((w)->context + 1))
#define LAYER(w) ((const local Layer *)RECORD(w))
#define LAYOUT(w) ((const local Layout *)(RECORD(w) + 8))
#define PROLOGUES(w) ((const local Prologue *)(RECORD(w) + 16))
#define SEGMENTS(w) ((const local Segment *)(PROLOGUES(w) + LAYER(w)->prologues))
#define STATE(w) ((w)->state + HEADER(w)->set)

#define ROLLED _Pragma("unroll 1")
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)
#define BY_PRODUCERS(i, first, stop) \
    ROLLED for (uint i = w->id < CONSUMERS ? -1 : (first) + w->id - CONSUMERS; i < (stop); i += PRODUCERS)
typedef union { float8 all; float4 half_[2]; float at[8]; } Plane;
