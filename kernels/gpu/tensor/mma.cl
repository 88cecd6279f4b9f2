// A stage's products on mma.sync, for Ampere and newer, in fp16. Each warp loads its matrices into registers.
#include "gpu/tensor/operands.cl"
#if !WGMMA

INLINE void load_matrices(uint *m, uint at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(16 * at) : "memory");
}

// d[16 pixels][8 outputs] += a * b
INLINE void product(float *d, const uint *a, const uint *b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

INLINE void settle(float *sums, const int count) {}
INLINE void await_previous_stage(void) {}

#define STAGES_RUNNING 0
INLINE void multiply_stage(float *sums, Operands o, uint stage, const int patches, const int outputs) {
    const uint lane = get_local_id(0) % 32, warp = get_local_id(0) / 32 % 4;
    uint pixels = stage + o.start.first + (2 * warp + lane / 8 % 2) * o.steps.row + lane / 16 * o.steps.plane + lane % 8;
    uint weights = stage + o.start.weights + lane / 16 * o.steps.group + lane % 16;
    ROLLED for (uint row = 0; row < o.start.tap_rows; row++, pixels += o.steps.pitch, weights += 3 * 16)
        UNROLL for (int column = 0; column < 3; column++) {
            uint a[MAX_PATCHES][4], b[4];
            UNROLL for (int i = 0; i < MAX_PATCHES; i++) if (i < patches)
                load_matrices(a[i], pixels + OFFSET_OF(i, o.steps.patch) + column);
            UNROLL for (int group = 0; group < 8; group += 2) if (group < outputs / 8) {
                load_matrices(b, weights + group * o.steps.group + 16 * column);
                UNROLL for (int i = 0; i < MAX_PATCHES; i++) if (i < patches) {
                    product(sums + i * (outputs / 2) + 4 * group, a[i], b);
                    product(sums + i * (outputs / 2) + 4 * group + 4, a[i], b + 2);
                }
            }
        }
    sync_warp();
}
#endif
