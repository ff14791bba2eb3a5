/* Where a card's NVLinks lead. */
#include "handle.h"

enum { MAX_LINKS = 18 };

struct remote {
	char address[16];
	unsigned type, device_id;
};

static int read_link(const struct card *card, unsigned link, struct remote *remote)
{
	char key[24], line[64];

	TRY(get_text(card->file, "nvlink0", line, sizeof line));
	if (link >= MAX_LINKS)
		return NVML_ERROR_INVALID_ARGUMENT;
	snprintf(key, sizeof key, "nvlink%u", link);
	TRY(get_text(card->file, key, line, sizeof line));
	return sscanf(line, "%15s %u %u", remote->address, &remote->type, &remote->device_id) == 3 ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

int nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, unsigned *active)
{
	struct remote remote;

	ENTER(device, WHOLE_GPU);
	TRY(read_link(&call.card, link, &remote));
	*active = 1;
	return NVML_SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci)
{
	struct remote remote;

	ENTER(device, WHOLE_GPU);
	TRY(read_link(&call.card, link, &remote));
	return fill_pci(remote.address, remote.device_id, pci);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, unsigned *type)
{
	struct remote remote;

	ENTER(device, WHOLE_GPU);
	TRY(read_link(&call.card, link, &remote));
	*type = remote.type;
	return NVML_SUCCESS;
}

int nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *info)
{
	ENTER(device, WHOLE_GPU);
	*info = (nvmlGpuFabricInfo_t){.status = number(call.card.file, "fabric_status", 0), .state = number(call.card.file, "fabric", 0)};
	char clique[UUID_SIZE], *next = clique;
	if (!text(call.card.file, "clique", clique, sizeof clique))
		return NVML_SUCCESS;
	for (int i = 0; i < 16; i++, next += 2)
		sscanf(next += *next == '-', "%2hhx", &info->clusterUuid[i]);
	info->cliqueId = atoi(next + 1);
	return NVML_SUCCESS;
}
