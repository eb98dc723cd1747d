// What sharded experts write into the inboxes of other ranks, and read from their own. These
// kernels only load and store. The barriers between them are torch's.
//
// An inbox has `room` rows from each rank, and the place of rank r's token t is r * room + t. It
// starts with notes: each rank's tag and number of tokens, and then each place's ids and weights.
#pragma once

#include "grouped_gemm/runtime/problem.hpp"

namespace grouped_gemm::routing {

struct Inboxes {
  const int64_t* addresses;  // on the device, by rank
  int ranks, rank, room;
};

// Contiguous ids and weights [tokens, k], and places [tokens, ranks] or [ranks * room, 1].
struct Notes {
  Stack ids, weights, places;
  const int64_t* tag;  // which tells one layer's rows from another's
  int experts;         // of each rank
};

// Sends all ranks the notes, and gives a token's place at each rank that has any of its experts,
// or -1. With more tokens than there is room for, only their number is sent, and none has a place.
void send_notes(const Queue& queue, const Inboxes& inboxes, const Notes& notes);

// Gives each place's ids among this rank's experts, its weights, and the place itself if it has any
// of them, or -1. `heads` [ranks, 2] receives the tags and the numbers of tokens. If it is null,
// another tag than this rank's stops the kernel.
void read_notes(const Queue& queue, const Inboxes& inboxes, const Notes& notes, int* heads);

// Writes row i of x to the rank of each place in places[i], among this rank's rows there. Those
// begin `offset` bytes into an inbox.
void push_rows(const Queue& queue, const Inboxes& inboxes, int64_t offset, const Stack& x,
               const Stack& places);

}  // namespace grouped_gemm::routing
