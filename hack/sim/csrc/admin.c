/*
 * admin GPU COMMAND ARGUMENT... is how the Go package reads and changes a card, so that
 * MIG's rules and the layout of the state exist once. It prints JSON, and heeds no fault.
 */
#include "sim.h"

static int add_ci(struct card *card, const struct gpu_instance *gi, unsigned slices)
{
	nvmlComputeInstanceProfileInfo_t info;
	struct compute_instance *ci;

	for (unsigned i = 0; i < COMPUTE_INSTANCE_PROFILES; i++)
		if (!compute_profile(card, gi, i, &info) && info.sliceCount == slices)
			return create_ci(card, gi, i, &ci);
	return NVML_ERROR_NOT_SUPPORTED;
}

/* PROFILE START SLICES... */
static int add_partition(struct card *card, char **args)
{
	struct profile profile;
	struct gpu_instance *gi;

	for (unsigned i = 0; read_profile(card, i, &profile) || strcmp(profile.name, args[0]); i++)
		if (i == GPU_INSTANCE_PROFILES)
			return NVML_ERROR_NOT_SUPPORTED;
	TRY(create_gi(card, &profile, (nvmlPlacement_t){atoi(args[1]), profile.size}, &gi));
	if (!args[2])
		return add_ci(card, gi, profile.info.sliceCount);
	if (!atoi(args[2]) && !args[3])
		return NVML_SUCCESS;
	for (args += 2; *args; args++)
		TRY(add_ci(card, gi, atoi(*args)));
	return NVML_SUCCESS;
}

static void wipe(struct card *card)
{
	memset(card->gis, 0, sizeof card->gis);
	memset(card->cis, 0, sizeof card->cis);
	EACH(process, card->processes)
		if (process->instance)
			process->serial = 0;
}

static int add_process(struct card *card, const char *partition, unsigned pid)
{
	char uuid[UUID_SIZE];
	serial_t instance = 0;

	EACH(ci, card->cis)
		if (ci->serial) {
			partition_uuid(card, ci, uuid);
			if (!strcmp(uuid, partition))
				instance = ci->serial;
		}
	if (*partition && !instance)
		return NVML_ERROR_NOT_FOUND;
	EACH(process, card->processes)
		if (!process->serial) {
			*process = (struct process){now(), instance, pid};
			printf("%llu\n", process->serial);
			return NVML_SUCCESS;
		}
	return NVML_ERROR_INSUFFICIENT_RESOURCES;
}

static void raise_event(struct card *card, unsigned type, unsigned data)
{
	memmove(card->events, card->events + 1, sizeof card->events - sizeof *card->events);
	card->events[MAX_EVENTS - 1] = (struct event){now(), type, data};
}

static int change(struct card *card, const char *command, char **args)
{
	if (!strcmp(command, "add-partition"))
		return add_partition(card, args);
	if (!strcmp(command, "add-process"))
		return add_process(card, args[0], atoi(args[1]));
	if (!strcmp(command, "remove-process")) {
		EACH(process, card->processes)
			if (process->serial == strtoull(args[0], NULL, 10))
				process->serial = 0;
	} else if (!strcmp(command, "wipe")) {
		wipe(card);
	} else if (!strcmp(command, "configure")) {
		card->compute_mode = atoi(args[0]);
		card->time_slice = atoi(args[1]);
	} else if (!strcmp(command, "set-power")) {
		card->power_limit = atoi(args[0]);
		card->locked_clock = atoi(args[1]);
	} else if (!strcmp(command, "xid")) {
		raise_event(card, EVENT_XID, atoi(args[0]));
		if (!strcmp(args[1], "true"))
			card->recovery_action = 1;
	} else if (!strcmp(command, "recovery-action")) {
		card->recovery_action = atoi(args[0]);
	} else if (!strcmp(command, "ecc")) {
		raise_event(card, EVENT_DOUBLE_BIT_ECC, 0);
		card->ecc_errors++;
	} else if (!strcmp(command, "detach")) {
		reset_card(card);
		card->detached = 1;
		card->minor = MAX_GPUS / 2 + card->gpu; /* Out of the others' way. */
	} else if (!strcmp(command, "attach")) {
		card->detached = 0;
		card->minor = atoi(args[0]);
	} else if (!strcmp(command, "lose")) {
		card->lost = 1;
	} else if (!strcmp(command, "reset")) {
		card->lost = card->recovery_action = card->ecc_errors = 0;
		memset(card->events, 0, sizeof card->events);
	} else {
		return NVML_ERROR_INVALID_ARGUMENT;
	}
	return NVML_SUCCESS;
}

static void show_uuids(const struct card *card, const struct gpu_instance *gi)
{
	char uuid[UUID_SIZE];
	int shown = 0;

	for (unsigned id = 0; id < MAX_INSTANCES; id++)
		EACH(ci, card->cis)
			if (ci->serial && ci->gi == gi->id && ci->id == id) {
				partition_uuid(card, ci, uuid);
				printf("%s\"%s\"", shown++ ? "," : ",\"UUIDs\":[", uuid);
			}
	if (shown)
		putchar(']');
}

static void show(const struct card *card)
{
	int shown = 0;

	printf("{\"MIGEnabled\":%s,\"Minor\":%u,\"ComputeMode\":%u,\"TimeSlice\":%u,\"Switched\":%s", card->mig == 1 ? "true" : "false",
	       card->minor, card->compute_mode, card->time_slice, card->switched ? "true" : "false");
	printf(",\"PowerLimit\":%u,\"LockedClock\":%u", card->power_limit, card->locked_clock);
	printf(",\"ECCErrors\":%u,\"Persistent\":%s", card->ecc_errors, card->persistent ? "true" : "false");
	printf(",\"Open\":%s", held_by_others(open_cards(), card->gpu) ? "true" : "false");
	EACH(gi, card->gis)
		if (gi->serial) {
			printf("%s{\"Profile\":\"%s\",\"Start\":%u,\"GI\":%u", shown++ ? "," : ",\"Partitions\":[", gi->profile.name, gi->start, gi->id);
			show_uuids(card, gi);
			putchar('}');
		}
	puts(shown ? "]}" : "}");
}

int main(int argc, char **argv)
{
	struct card card;

	if (argc < 3)
		return 2;
	if (!strcmp(argv[2], "show")) {
		read_card(atoi(argv[1]), &card);
		show(&card);
		return 0;
	}
	int lock = edit_card(atoi(argv[1]), &card);
	int status = finish_edit(lock, &card, change(&card, argv[2], argv + 3));
	if (status)
		fputs(nvmlErrorString(status), stderr);
	return status != 0;
}
