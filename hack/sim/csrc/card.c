/* Reading and changing a card's run-time state. */
#include "sim.h"

void read_card(int gpu, struct card *card)
{
	char file[32];

	snprintf(file, sizeof file, "cards/gpu%d", gpu);
	if (read_file(file, card, sizeof *card) != sizeof *card)
		memset(card, 0, sizeof *card);
	card->gpu = gpu;
	snprintf(card->file, sizeof card->file, "gpu%d", gpu);
	if (!card->switched) {
		card->mig = number(card->file, "mig", -1);
		card->minor = number(card->file, "minor", 0);
	}
	if (!card->requested)
		card->pending = card->mig;
}

/* edit_card returns a lock for finish_edit. */
int edit_card(int gpu, struct card *card)
{
	int lock = lock_state();

	read_card(gpu, card);
	return lock;
}

/* Wherever the caller is killed, an instance that exists has its files in /proc. */
static int save(const struct card *card)
{
	char file[32];
	struct card was;

	read_card(card->gpu, &was);
	snprintf(file, sizeof file, "cards/gpu%d", card->gpu);
	TRY(add_to_proc(&was, card));
	TRY(write_file(file, card, sizeof *card));
	remove_from_proc(&was, card);
	return NVML_SUCCESS;
}

/* finish_edit keeps the changes unless status is an error. */
int finish_edit(int lock, const struct card *card, int status)
{
	if (!status)
		status = save(card);
	unlock_state(lock);
	return status;
}

/* reset_card leaves only the minor, and a recovery action that asks for more than a reset. */
void reset_card(struct card *card)
{
	enum { GPU_RESET = 1, DRAIN_AND_RESET = 4 };
	struct card was = *card;

	*card = (struct card){.gpu = was.gpu, .minor = was.minor, .switched = 1, .mig = number(was.file, "mig_without_reset", 0) ? 0 : was.pending};
	strcpy(card->file, was.file);
	if (was.recovery_action != GPU_RESET && was.recovery_action != DRAIN_AND_RESET)
		card->recovery_action = was.recovery_action;
}

/* open_cards returns a descriptor through which cards are held, until it is closed. */
int open_cards(void)
{
	char path[PATH_MAX];

	state_path("opened", path);
	return open(path, O_RDONLY | O_CLOEXEC);
}

void hold_card(int cards, int gpu)
{
	fcntl(cards, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = gpu, .l_len = 1});
}

int held_by_others(int cards, int gpu)
{
	struct flock lock = {.l_type = F_WRLCK, .l_start = gpu, .l_len = 1};

	return !fcntl(cards, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static serial_t busy_until(void)
{
	serial_t end = 0, time = now();

	read_file("cards/busy", &end, sizeof end);
	return end > time ? end : time;
}

static void sleep_until(serial_t end)
{
	sleep_ms(((long long)(end - now()) + 999999) / 1000000);
}

/*
 * The module has one lock for the instances of all cards. occupy_module books the next
 * free time of it and waits for the end of that, so a frozen caller stops nobody.
 */
void occupy_module(long long ms)
{
	int lock = lock_state();
	serial_t end = busy_until() + ms * 1000000;

	write_file("cards/busy", &end, sizeof end);
	unlock_state(lock);
	sleep_until(end);
}

void await_module(void)
{
	sleep_until(busy_until());
}
