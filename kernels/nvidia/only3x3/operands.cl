// What a consumer multiplies, and how it holds its sums.
//
// A consumer sums PATCHES patches of 8x8 pixels by OUTPUTS channels. Warp w has rows 2w and 2w + 1 of each
// patch, and lane l column l / 4. The host orders each 32 outputs so that lane l gets plane l % 4 whole.
//
// An upsampled source has two rows of taps, not three: two of the three rows that an output meets are the
// same row of the source, so the host adds their weights. Which two depends on whether the output row is
// even, so there the consumers take alternate rows, each with weights of its own.
//
// A product of only 32 columns is bound by local memory. So wgmma's largest tile of 32 outputs in fp16 has PAIRED
// rows: one product of 64 columns makes a row and the next. An odd row and the next meet the same two rows of an
// upsampled source. Other sources have four rows of taps, with zeros in the first and the last; or two, if one
// plane is all they have, since a product then takes the row below for its second plane.
//
// The files in shaped/ are compiled once for each shape of tile, with PATCHES and OUTPUTS defined.
#include "nvidia/only3x3/values.cl"

#define SHAPED(name) JOIN(JOIN(name, PATCHES), JOIN(x, OUTPUTS))
#define PAIRED (WGMMA && HALF && PATCHES == 4)
#define SUMS (PATCHES * OUTPUTS / 2)  // of each work-item
#define CAN_SPLIT (PATCHES < 4)
#define FITS_STAGING (STAGING && SUMS == 64)
#define EACH_PATCH(i) EACH(i, PATCHES)
#define EACH_GROUP(g) EACH(g, OUTPUTS / 32)
#define SUM_AT(patch, row, group, channel) \
    ((patch) * (OUTPUTS / 2) + 16 * (group) + 4 * ((channel) / 2) + 2 * (row) + (channel) % 2)
// The epilogue wants a patch's two rows to be neighbours, for the pool.
#define SUM(i, r, g, c) sums[PAIRED ? SUM_AT(((i) & 2) + (r), (i) & 1, g, c) : SUM_AT(i, r, g, c)]
#define PLANE_OF(i, r, g) \
    (float8)(SUM(i, r, g, 0), SUM(i, r, g, 1), SUM(i, r, g, 2), SUM(i, r, g, 3), \
             SUM(i, r, g, 4), SUM(i, r, g, 5), SUM(i, r, g, 6), SUM(i, r, g, 7))

// A consumer's patch i lies at (i & 1) * step[0] + (i >> 1) * step[1].
#define OFFSET_OF(i, step) (((i) & 1 ? (step)[0] : 0) + ((i) & 2 ? (step)[1] : 0))

// Where this lane's sums go.
typedef struct {
    int pixel[4][2], pooled[2];  // -1 for nowhere. Of two patches, even columns pool the first and odd ones the second.
    ulong out, pooled_out;
    uint pixels;       // of a plane
    uint plane;        // this lane's first
    int planes_left;   // from there on
    bool only_relu;
} Targets;

#define REAL(pixel, g) ((pixel) >= 0 && 4 * (g) < t.planes_left)
#define PLACE(tensor, pixels, pixel, g) place_in(tensor, pixels, t.plane + 4 * (g), pixel)
