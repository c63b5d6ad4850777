// NCCL between processes on one machine. A collective holds its stream until every rank's stream reaches it.
// Small messages really cross, as frameworks agree on sizes and objects through them. Large ones only take time.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

#include "memory.h"
#include "timeline.h"

namespace {
constexpr long kMostCalls = 1 << 22;
constexpr long kMailboxes = 16;  // a rank's, used in turn: it cannot get far ahead of the others
constexpr int kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t

using Mailbox = char[kRealCopyBytes];
using Receive = std::function<void(Mailbox* by_rank)>;
}  // namespace

struct ncclComm { Mailbox* mailboxes; std::atomic<Ns>* arrivals; int rank, ranks; long calls; };

namespace {
struct Message { const void* from; size_t sent; void* to; size_t received; };

ncclResult_t meet(ncclComm* comm, Message message, void* stream, Receive receive) {
    static const double bytes_per_ns = setting("EMULATED_LINK_GBPS", 100);
    if (comm->calls == kMostCalls) return ncclInternalError;
    long call = comm->calls++;
    size_t size = std::max(message.sent, message.received);
    Op op{Op::kCollective, 20'000 + Ns(size / bytes_per_ns), nullptr, {comm->arrivals + call * comm->ranks, comm->rank, comm->ranks, [] {}}};
    if (size <= kRealCopyBytes) {
        Mailbox* by_rank = comm->mailboxes + call % kMailboxes * comm->ranks;
        op.meeting.contribute = [=] { if (message.from) memcpy(by_rank[comm->rank], message.from, message.sent); };
        if (message.to) {
            will_hold_values(message.to, message.received);
            op.effects = {[=] { receive(by_rank); }};
        }
    }
    spend(10'000);
    device.queue(stream, std::move(op));
    return ncclSuccess;
}

template <class T> void reduce(Mailbox* by_rank, int ranks, size_t first, size_t count, ncclRedOp_t how, void* to) {
    for (size_t at = 0; at < count; at++) {
        T result = ((T*)by_rank[0])[first + at];
        for (int rank = 1; rank < ranks; rank++) {
            T next = ((T*)by_rank[rank])[first + at];
            result = how == ncclMax ? std::max(result, next) : how == ncclMin ? std::min(result, next) : how == ncclProd ? result * next : result + next;
        }
        ((T*)to)[at] = how == ncclAvg ? result / ranks : result;
    }
}

// Narrow floats have no arithmetic here, so a rank gets its own back.
Receive reduction(ncclComm* comm, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t how, void* to) {
    return [=](Mailbox* by_rank) {
        switch (type) {
            case ncclInt8: return reduce<int8_t>(by_rank, comm->ranks, first, count, how, to);
            case ncclUint8: return reduce<uint8_t>(by_rank, comm->ranks, first, count, how, to);
            case ncclInt32: return reduce<int32_t>(by_rank, comm->ranks, first, count, how, to);
            case ncclInt64: return reduce<int64_t>(by_rank, comm->ranks, first, count, how, to);
            case ncclFloat32: return reduce<float>(by_rank, comm->ranks, first, count, how, to);
            case ncclFloat64: return reduce<double>(by_rank, comm->ranks, first, count, how, to);
            default: memcpy(to, by_rank[comm->rank] + first * kSizes[type], count * kSizes[type]);
        }
    };
}

// A real device goes on while its host sleeps, so the other ranks must hear of its progress.
void keep_advancing() {
    std::thread([] { for (;; usleep(500)) device.ask([] { return true; }); }).detach();
}
}  // namespace

extern "C" {
ncclResult_t ncclGetVersion(int* version) { *version = NCCL_VERSION_CODE; return ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "error in the emulated NCCL"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) { *ranks = comm->ranks; return ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { *rank = comm->rank; return ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    snprintf(id->internal, sizeof id->internal, "%s/emulated-nccl-%d-%ld", P_tmpdir, getpid(), now());
    return ncclSuccess;
}

// It returns when every rank has joined, as the real one does. The file is not needed after that.
ncclResult_t ncclCommInitRank(ncclComm_t* out, int ranks, ncclUniqueId id, int rank) {
    static std::once_flag once;
    std::call_once(once, keep_advancing);
    size_t size = ranks * (kMailboxes * sizeof(Mailbox) + kMostCalls * sizeof(Ns));
    int file = open(id.internal, O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
    if (file < 0) return ncclSystemError;
    void* shared = ftruncate(file, size) ? MAP_FAILED : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED) return ncclSystemError;
    auto* arrivals = (std::atomic<Ns>*)((Mailbox*)shared + ranks * kMailboxes);
    arrivals[rank] = now();
    for (int other = 0; other < ranks; other++)
        while (!arrivals[other]) usleep(1000);
    unlink(id.internal);
    *out = new ncclComm{(Mailbox*)shared, arrivals, rank, ranks, 1};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
    return ncclCommInitRank(out, ranks, id, rank);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t how, ncclComm_t comm, cudaStream_t stream) {
    size_t size = count * kSizes[type];
    return meet(comm, {from, size, to, size}, stream, reduction(comm, 0, count, type, how, to));
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t how, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclAllReduce(from, comm->rank == root ? to : nullptr, count, type, how, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t how, ncclComm_t comm, cudaStream_t stream) {
    size_t size = count * kSizes[type];
    return meet(comm, {from, size * comm->ranks, to, size}, stream, reduction(comm, count * comm->rank, count, type, how, to));
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    size_t size = count * kSizes[type];
    return meet(comm, {from, size, to, size * comm->ranks}, stream, [=](Mailbox* by_rank) {
        for (int rank = 0; rank < comm->ranks; rank++) memcpy((char*)to + rank * size, by_rank[rank], size);
    });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    size_t size = count * kSizes[type];
    return meet(comm, {comm->rank == root ? from : nullptr, size, to, size}, stream, [=](Mailbox* by_rank) { memcpy(to, by_rank[root], size); });
}

ncclResult_t ncclBcast(void* at, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(at, at, count, type, root, comm, stream);
}

// These are not modelled, and must not seem to work in no time.
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclGather(const void*, void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*) { return ncclInvalidUsage; }
}
