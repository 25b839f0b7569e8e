/* A program of the kind that must outlive releases. It relies on what its header promises and on
 * nothing else, so what it checks is only ever added to. */
#ifndef CLIENT_H
#define CLIENT_H

#include <moekern.h>

/* ---- support.c ---- */

extern moekern_context context;
extern moekern_error *error;

void expect(int holds, const char *claim, const char *file, int line);
#define EXPECT(claim) expect(claim, #claim, __FILE__, __LINE__)
#define GIVES(expected, call) EXPECT((call) == (expected) && error->status == (expected))
#define WORKS(call) GIVES(MOEKERN_STATUS_OK, call)

/* Zeros with garbage after them, which a library meets if it takes a struct for a longer one. */
void *guarded(size_t bytes);
/* The same, with its struct_size set. */
void *sized(size_t bytes);
#define NEW(type) ((type *)sized(sizeof(type)))

/* A dense tensor in the context's memory. Leading sides of 0 are left out. Eight-bit values are
 * given as their bits, and without `values` it holds garbage. */
moekern_tensor tensor(int dtype, size_t experts, size_t rows, size_t columns, const float *values);
/* Integers must be equal, and others within 1%. */
int holds(moekern_tensor found, const float *expected);
moekern_workspace workspace_of(size_t scratch_bytes);

/* Checks the garbage of `guarded`, and destroys the buffers and workspaces. */
void finish(void);

/* ---- layer.c: a layer whose every step has a known answer ---- */

enum { EXPERTS = 4, TOP_K = 2, TOKENS = 4, ROUTES = TOKENS * TOP_K, WIDTH = 128 /* H and I */ };

extern const float chosen_ids[ROUTES], chosen_weights[ROUTES], chosen_counts[EXPERTS];
extern float token_rows[TOKENS * WIDTH], route_rows[ROUTES * WIDTH], output_rows[TOKENS * WIDTH];

void work_out_answers(void);
moekern_tensor token_tensor(void);
moekern_matrix *plain_matrix(moekern_tensor values);
moekern_matrix *diagonal(int experts, int outputs, int shift, int growth);
moekern_bank *model_bank(void);
moekern_routing *model_routing(void);
moekern_layer_options *model_options(void);
/* Runs it through `exchange`, unless that is null. */
void check_layer(moekern_exchange exchange);
void check_layer_refusals(void);

/* ---- stages.c, exchange.c and since_0_2.c ---- */

void check_stages(void);
void check_exchange(void);
void check_since_0_2(void);

#endif
