// What direct.cl gives each of its methods: one phase and panel of a patch. They store the sums, with the bias and
// the early slope.
#include "cpu/epilogue.cl"
#include "cpu/fetches.cl"

typedef struct {
    const Target *target;
    int block, blocks, rows, columns;
    int planar;              // the sources are
    const global float *in;  // the sheets, from the first position on
    long in_pitch;
    const global int *offsets;
    long steps;
    const global float *weights;
    long at, pitch, stride, plane;  // the first output pixel, and how far it is to the next row's, column's and block's
    global vec *room;
    Fetches *fetches;
    int phases;  // that share those
} Work;
