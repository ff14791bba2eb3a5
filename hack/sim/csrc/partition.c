/* MIG's rules: which instances a card can have, and when they can go. */
#include "sim.h"

/* read_profile takes one of NVML's profile enums, which are not the profiles' IDs. */
int read_profile(const struct card *card, unsigned index, struct profile *profile)
{
	char key[24], line[128];
	nvmlGpuInstanceProfileInfo_t *info = &profile->info;

	if (index >= GPU_INSTANCE_PROFILES)
		return NVML_ERROR_INVALID_ARGUMENT;
	snprintf(key, sizeof key, "profile%u", index);
	if (!text(card->file, key, line, sizeof line))
		return NVML_ERROR_NOT_SUPPORTED;
	memset(profile, 0, sizeof *profile);
	sscanf(line, "%23s %u %u %u %u %u %u %u %u %llu %u %u", profile->name, &info->id, &info->sliceCount, &info->instanceCount,
	       &info->multiprocessorCount, &info->engines.copy, &info->engines.decoders, &info->engines.jpeg, &info->engines.ofa,
	       &info->memorySizeMB, &profile->size, &profile->starts);
	return NVML_SUCCESS;
}

/* A compute profile's ID is its enum. */
int compute_profile(const struct card *card, const struct gpu_instance *gi, unsigned index, nvmlComputeInstanceProfileInfo_t *info)
{
	static const unsigned widths[COMPUTE_INSTANCE_PROFILES] = {1, 2, 3, 4, 7};
	const nvmlGpuInstanceProfileInfo_t *whole = &gi->profile.info;
	struct profile smallest;

	if (index >= COMPUTE_INSTANCE_PROFILES)
		return NVML_ERROR_INVALID_ARGUMENT;
	unsigned slices = widths[index];
	if (!slices || slices > whole->sliceCount || (slices == 3 && whole->sliceCount == 4))
		return NVML_ERROR_NOT_SUPPORTED;
	TRY(read_profile(card, 0, &smallest));
	unsigned multiprocessors = slices == whole->sliceCount ? whole->multiprocessorCount : slices * smallest.info.multiprocessorCount;
	*info = (nvmlComputeInstanceProfileInfo_t){index, slices, whole->sliceCount / slices, multiprocessors, whole->engines};
	return NVML_SUCCESS;
}

/* With a serial of 0, find_gi and find_ci return the first free slot. */
struct gpu_instance *find_gi(struct card *card, serial_t serial)
{
	EACH(gi, card->gis)
		if (gi->serial == serial)
			return gi;
	return NULL;
}

struct compute_instance *find_ci(struct card *card, serial_t serial)
{
	EACH(ci, card->cis)
		if (ci->serial == serial)
			return ci;
	return NULL;
}

static unsigned span(unsigned start, unsigned size)
{
	return ((1u << size) - 1) << start;
}

int create_gi(struct card *card, const struct profile *profile, nvmlPlacement_t placement, struct gpu_instance **made)
{
	unsigned taken = 0, alike = 0;

	if (card->mig != 1)
		return NVML_ERROR_NOT_SUPPORTED;
	if (placement.size != profile->size || placement.start > 7 || !(profile->starts >> placement.start & 1))
		return NVML_ERROR_INVALID_ARGUMENT;
	EACH(gi, card->gis)
		if (gi->serial) {
			taken |= span(gi->start, gi->profile.size);
			alike += gi->profile.info.id == profile->info.id;
		}
	if (taken & span(placement.start, placement.size) || alike >= profile->info.instanceCount || !(*made = find_gi(card, 0)))
		return NVML_ERROR_INSUFFICIENT_RESOURCES;
	**made = (struct gpu_instance){now(), *made - card->gis + 1, placement.start, *profile};
	return NVML_SUCCESS;
}

int create_ci(struct card *card, const struct gpu_instance *gi, unsigned profile, struct compute_instance **made)
{
	nvmlComputeInstanceProfileInfo_t info;
	unsigned taken = 0, ids = 0, start = 0;

	TRY(compute_profile(card, gi, profile, &info));
	EACH(ci, card->cis)
		if (ci->serial && ci->gi == gi->id) {
			taken |= span(ci->start, ci->slices);
			ids |= 1u << ci->id;
		}
	while (taken & span(start, info.sliceCount))
		start++;
	if (start + info.sliceCount > gi->profile.info.sliceCount || !(*made = find_ci(card, 0)))
		return NVML_ERROR_INSUFFICIENT_RESOURCES;
	**made = (struct compute_instance){now(), gi->id, __builtin_ctz(~ids), profile, start, info.sliceCount};
	return NVML_SUCCESS;
}

int destroy_gi(struct card *card, serial_t serial)
{
	struct gpu_instance *gi = find_gi(card, serial);

	if (!gi)
		return NVML_ERROR_NOT_FOUND;
	EACH(ci, card->cis)
		if (ci->serial && ci->gi == gi->id)
			return NVML_ERROR_IN_USE;
	gi->serial = 0;
	return NVML_SUCCESS;
}

int destroy_ci(struct card *card, serial_t serial)
{
	struct compute_instance *ci = find_ci(card, serial);

	if (!ci)
		return NVML_ERROR_NOT_FOUND;
	EACH(process, card->processes)
		if (process->serial && process->instance == serial)
			return NVML_ERROR_IN_USE;
	ci->serial = 0;
	return NVML_SUCCESS;
}

/* partition_uuid must agree with GPU.PartitionUUID. It is two rounds of 64-bit FNV-1a. */
void partition_uuid(const struct card *card, const struct compute_instance *ci, char uuid[UUID_SIZE])
{
	const struct gpu_instance *gi = &card->gis[ci->gi - 1];
	char parent[UUID_SIZE] = "", name[192];
	unsigned long long hash = 0xcbf29ce484222325, half[2];

	text(card->file, "uuid", parent, sizeof parent);
	snprintf(name, sizeof name, "%u/%u/%s/%s", ci->id, gi->start, gi->profile.name, parent);
	for (int i = 0; i < 2; half[i++] = hash)
		for (const char *c = name; *c; c++)
			hash = (hash ^ (unsigned char)*c) * 0x100000001b3;
	snprintf(uuid, UUID_SIZE, "MIG-%08llx-%04llx-%04llx-%04llx-%012llx", half[0] >> 32, half[0] >> 16 & 0xffff, half[0] & 0xffff,
		 half[1] >> 48, half[1] & 0xffffffffffff);
}
