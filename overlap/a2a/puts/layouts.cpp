// What Python must know of NCCL's structs, which change in each of its releases.
#include <nccl.h>
#include <nccl_device.h>

#include <new>

extern "C" {

int header_version() { return NCCL_VERSION_CODE; }
int unique_id_bytes() { return sizeof(ncclUniqueId); }
int device_comm_bytes() { return sizeof(ncclDevComm); }
int requirements_bytes() { return sizeof(ncclDevCommRequirements); }

// One context, so that the puts to a node keep their order. `query` is ncclCommQueryProperties.
void require(void* memory, int signals, int counters, void* query, ncclComm_t comm) {
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
  auto* needs = new (memory) ncclDevCommRequirements NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  auto* needs = new (memory) ncclDevCommRequirements{};
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
  // Under NCCL_CROSS_NIC=0 it connects only rails. Ours is one, unless NVLink joins some nodes.
  ncclCommProperties_t has = NCCL_COMM_PROPERTIES_INITIALIZER;
  const bool known = reinterpret_cast<decltype(&ncclCommQueryProperties)>(query)(comm, &has) == 0;
  const bool by_rail = known && has.ginType == NCCL_GIN_TYPE_NONE && has.nLsaTeams == has.nRanks;
  needs->ginConnectionType = by_rail ? NCCL_GIN_CONNECTION_RAIL : NCCL_GIN_CONNECTION_FULL;
#else
  needs->ginForceEnable = true;
#endif
  needs->ginContextCount = 1;
  needs->ginSignalCount = signals;
  needs->ginCounterCount = counters;
}
}
