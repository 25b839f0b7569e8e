/* The calls that take a stream, with that as an integer. Go's runtime aborts when it finds a
 * pointer as small as CUDA's 0x1 or 0x2 on a goroutine's stack. */
#ifndef MOEKERN_GO_STREAMS_H
#define MOEKERN_GO_STREAMS_H

#include <moekern.h>
#include <stdint.h>

#define STAGE(call, Handle, Args)                                                                  \
  static inline moekern_status go_##call(Handle handle, const Args *args, uintptr_t stream,        \
                                         moekern_error *error) {                                   \
    return call(handle, args, (void *)stream, error);                                              \
  }

STAGE(moekern_route, moekern_context, moekern_route_args)
STAGE(moekern_align, moekern_workspace, moekern_align_args)
STAGE(moekern_quantize, moekern_context, moekern_quantize_args)
STAGE(moekern_gemm, moekern_workspace, moekern_gemm_args)
STAGE(moekern_combine, moekern_context, moekern_combine_args)
STAGE(moekern_linear, moekern_context, moekern_linear_args)
STAGE(moekern_pack, moekern_context, moekern_matrix)
STAGE(moekern_repack, moekern_context, moekern_repack_args)
STAGE(moekern_exchange_dispatch, moekern_exchange, moekern_dispatch_args)
STAGE(moekern_exchange_combine, moekern_exchange, moekern_combine_args)
STAGE(moekern_exchange_sum, moekern_exchange, moekern_sum_args)

static inline moekern_status go_moekern_layer_run(moekern_layer layer, moekern_workspace workspace,
                                                  const moekern_layer_args *args, uintptr_t stream,
                                                  moekern_error *error) {
  return moekern_layer_run(layer, workspace, args, (void *)stream, error);
}

static inline moekern_status go_moekern_pack_measure(moekern_context context,
                                                     const moekern_matrix *matrix,
                                                     const moekern_tensor *bytes, uintptr_t stream,
                                                     moekern_error *error) {
  return moekern_pack_measure(context, matrix, bytes, (void *)stream, error);
}

/* Given a void *, cgo would check all of the Go object that a slice lies in. */
static inline moekern_status go_moekern_context_copy(moekern_context context, char *destination,
                                                     const char *source, size_t bytes,
                                                     uintptr_t stream, moekern_error *error) {
  return moekern_context_copy(context, destination, source, bytes, (void *)stream, error);
}

static inline moekern_status
go_moekern_context_synchronize(moekern_context context, uintptr_t stream, moekern_error *error) {
  return moekern_context_synchronize(context, (void *)stream, error);
}

#endif
