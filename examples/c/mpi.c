/* Spreads a layer's experts over the processes of `mpirun`, on the CPU, with MPI as the exchange's
 * all-to-all. Each rank checks its output against the whole layer's, bit for bit. */
#include <moekern.h>

#include <mpi.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 256, WIDTH = 128, EXPERTS = 24, TOP_K = 4, CAPACITY = 16, STEPS = 6 };

/* Every size and offset of a transfer is a multiple of this, so MPI's ints reach 16 GB. */
enum { WORD_BYTES = 8 };

static moekern_error error;

static void stop(const char *reason) {
  fprintf(stderr, "%s\n", reason);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void check(moekern_status status) {
  if (status != MOEKERN_STATUS_OK) {
    stop(error.message);
  }
}

/* ---- The transport ---- */

struct world {
  MPI_Comm comm;
  int rank, ranks;
};

static int to_words(const size_t *bytes, size_t ranks, int *words) {
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (bytes[rank] % WORD_BYTES != 0 || bytes[rank] / WORD_BYTES > INT_MAX) {
      return 0;
    }
    words[rank] = (int)(bytes[rank] / WORD_BYTES);
  }
  return 1;
}

static int all_to_all(void *user, const moekern_transfer *transfer) {
  const struct world *world = user;
  int sent[MOEKERN_MAX_EXCHANGE_RANKS], sent_at[MOEKERN_MAX_EXCHANGE_RANKS];
  int received[MOEKERN_MAX_EXCHANGE_RANKS], received_at[MOEKERN_MAX_EXCHANGE_RANKS];
  if (!to_words(transfer->send_bytes, transfer->ranks, sent) ||
      !to_words(transfer->send_offsets, transfer->ranks, sent_at) ||
      !to_words(transfer->receive_bytes, transfer->ranks, received) ||
      !to_words(transfer->receive_offsets, transfer->ranks, received_at)) {
    return MPI_ERR_COUNT;
  }

  const double deadline = MPI_Wtime() + (double)transfer->timeout_ms / 1000;
  MPI_Request request;
  int status = MPI_Ialltoallv(transfer->send, sent, sent_at, MPI_UINT64_T, transfer->receive,
                              received, received_at, MPI_UINT64_T, world->comm, &request);
  for (int done = 0; status == MPI_SUCCESS && !done;) {
    status = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    /* MPI cannot cancel a collective, so returning would leave it the library's buffers. */
    if (!done && MPI_Wtime() > deadline) {
      stop("a peer stayed silent in an all-to-all");
    }
  }
  return status;
}

static moekern_exchange connect_exchange(moekern_context context, struct world *world, int counts) {
  const moekern_exchange_options options = {.struct_size = sizeof options,
                                            .rank = world->rank,
                                            .ranks = world->ranks,
                                            .experts = EXPERTS,
                                            .top_k = TOP_K,
                                            .hidden = HIDDEN,
                                            .capacity = CAPACITY,
                                            .dtype = MOEKERN_DTYPE_F32,
                                            .counts = counts,
                                            .transport = MOEKERN_TRANSPORT_CALLBACK,
                                            .all_to_all = all_to_all,
                                            .user = world};
  static moekern_exchange_card card, cards[MOEKERN_MAX_EXCHANGE_RANKS];
  moekern_exchange exchange;
  check(moekern_exchange_create(context, &options, &exchange, &card, &error));
  MPI_Allgather(&card, sizeof card, MPI_BYTE, cards, sizeof card, MPI_BYTE, world->comm);
  check(moekern_exchange_connect(&exchange, 1, cards, world->ranks, &error));
  return exchange;
}

/* ---- The layer ---- */

/* A real rank would hold only its own experts. The others are here for the check. */
static _Alignas(16) float gate[EXPERTS][WIDTH * HIDDEN], up[EXPERTS][WIDTH * HIDDEN],
    down[EXPERTS][HIDDEN * WIDTH];

static void fill(float *values, int count, float largest) {
  for (int i = 0; i < count; ++i) {
    values[i] = ((float)rand() / (float)RAND_MAX * 2 - 1) * largest;
  }
}

static moekern_matrix matrix(float *values, size_t experts, size_t outputs, size_t inputs) {
  return (moekern_matrix){
      .struct_size = sizeof(moekern_matrix),
      .values = {values, MOEKERN_DTYPE_F32, .rank = 3, .shape = {experts, outputs, inputs}}};
}

static moekern_tensor rows(float *values, size_t tokens, size_t columns) {
  return (moekern_tensor){values, MOEKERN_DTYPE_F32, .rank = 2, .shape = {tokens, columns}};
}

/* The banks hold this rank's experts, while the routing chooses among those of all ranks. */
static moekern_layer create_layer(moekern_context context, size_t rank, size_t ranks) {
  const size_t share = EXPERTS / ranks, first = rank * share;
  const moekern_matrix matrices[] = {matrix(gate[first], share, WIDTH, HIDDEN),
                                     matrix(up[first], share, WIDTH, HIDDEN),
                                     matrix(down[first], share, HIDDEN, WIDTH)};
  const moekern_bank bank = {
      .struct_size = sizeof bank, .gate = &matrices[0], .up = &matrices[1], .down = &matrices[2]};
  const moekern_bank *const banks[] = {&bank};
  const moekern_routing routing = {.struct_size = sizeof routing, .top_k = TOP_K};
  const moekern_layer_options options = {.struct_size = sizeof options,
                                         .banks = banks,
                                         .bank_count = 1,
                                         .routing = &routing,
                                         .ranks = ranks};
  moekern_layer layer;
  check(moekern_layer_create(context, &options, &layer, &error));
  return layer;
}

/* A server would make its workspace once, for CAPACITY tokens. */
static void run(moekern_context context, moekern_layer layer, const moekern_layer_args *args) {
  const moekern_batch_limits limits = {
      .struct_size = sizeof limits, .tokens = CAPACITY, .exchange = args->exchange};
  moekern_workspace_options options = {.struct_size = sizeof options};
  moekern_workspace workspace;
  check(moekern_layer_scratch_size(layer, &limits, &options.scratch_bytes, &error));
  options.scratch = malloc(options.scratch_bytes);
  check(moekern_workspace_create(context, &options, &workspace, &error));
  check(moekern_layer_run(layer, workspace, args, NULL, &error));
  check(moekern_workspace_destroy(workspace, &error));
  free(options.scratch);
}

/* Returns the number of steps in which this rank's output differs from the whole layer's. */
static int run_steps(moekern_context context, const struct world *world,
                     moekern_exchange exchange) {
  static _Alignas(16) float input[CAPACITY * HIDDEN], logits[CAPACITY * EXPERTS],
      output[CAPACITY * HIDDEN], expected[CAPACITY * HIDDEN];
  const moekern_layer share = create_layer(context, world->rank, world->ranks);
  const moekern_layer whole = create_layer(context, 0, 1);
  int wrong = 0;
  for (int step = 0; step < STEPS; ++step) {
    /* Ranks bring different numbers of tokens. One that has none still makes the step. */
    const int tokens = (step + world->rank) % 5 * CAPACITY / 4;
    fill(input, tokens * HIDDEN, 1);
    fill(logits, tokens * EXPERTS, 2);
    moekern_layer_args args = {.struct_size = sizeof args,
                               .input = rows(input, tokens, HIDDEN),
                               .logits = rows(logits, tokens, EXPERTS),
                               .output = rows(output, tokens, HIDDEN),
                               .exchange = exchange};
    run(context, share, &args);

    args.output.data = expected;
    args.exchange = (moekern_exchange){0};
    run(context, whole, &args);
    wrong += memcmp(output, expected, sizeof(float) * tokens * HIDDEN) != 0;
  }
  check(moekern_layer_destroy(share, &error));
  check(moekern_layer_destroy(whole, &error));
  return wrong;
}

int main(int argc, char **argv) {
  struct world world = {.comm = MPI_COMM_WORLD};
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(world.comm, &world.rank);
  MPI_Comm_size(world.comm, &world.ranks);

  srand(1); /* the same weights on every rank */
  for (int expert = 0; expert < EXPERTS; ++expert) {
    fill(gate[expert], WIDTH * HIDDEN, 0.2F);
    fill(up[expert], WIDTH * HIDDEN, 0.2F);
    fill(down[expert], HIDDEN * WIDTH, 0.2F);
  }
  srand(2 + world.rank); /* and tokens of its own */

  const moekern_context_options options = {
      .struct_size = sizeof options, .backend = MOEKERN_BACKEND_CPU, .threads = 1};
  moekern_context context;
  check(moekern_context_create(&options, &context, &error));
  int wrong = 0;
  for (int counts = MOEKERN_COUNTS_FIXED; counts <= MOEKERN_COUNTS_EXACT; ++counts) {
    const moekern_exchange exchange = connect_exchange(context, &world, counts);
    wrong += run_steps(context, &world, exchange);
    check(moekern_exchange_destroy(exchange, &error));
  }
  check(moekern_context_destroy(context, &error));

  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, world.comm);
  if (world.rank == 0) {
    printf("%d experts on %d ranks: %d of %d outputs differ from the whole layer's\n", EXPERTS,
           world.ranks, wrong, 2 * STEPS * world.ranks);
  }
  MPI_Finalize();
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
