// Products on mma.sync, for Ampere and newer, in fp16. Each warp loads its matrices into registers.
#include "nvidia/only3x3/operands.cl"
#if !WGMMA

INLINE void load_matrices(uint *m, uint at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(16 * at) : "memory");
}

// d[16 pixels][8 outputs] += a * b
INLINE void product(float *d, const uint *a, const uint *b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#define STAGES_RUNNING 0
INLINE void await_previous_stage(void) {}
#endif
