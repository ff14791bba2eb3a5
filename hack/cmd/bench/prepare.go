package main

import (
	"context"
	"errors"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
)

const (
	// settle lets the work of the last step end before the next is timed.
	settle = 10 * time.Millisecond
	// refill is the time in which the official driver's rate limiter gets its whole burst back.
	refill = 2 * time.Second
)

func (b *bench) prepare(ctx context.Context) error {
	for _, step := range []func(context.Context) error{b.prepareOne, b.prepareEight, b.prepareInTurn} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// get is the one request that no driver can spare in a Prepare. It is made with
// the driver's account, since an administrator's skips authorisation and queueing.
func (c *contender) get(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	_, err := c.Account.ResourceV1().ResourceClaims(claim.Namespace).Get(ctx, claim.Name, metav1.GetOptions{})
	return err
}

// timePrepare times new claims for some devices, all at once.
func (b *bench) timePrepare(ctx context.Context, c *contender, series *figures.Series, w wish) error {
	w.node, w.podless = c.Name, true
	made, err := b.schedule(ctx, w)
	if err != nil {
		return err
	}
	time.Sleep(settle)
	err = series.Time(func() error { return c.prepareAll(ctx, made.claims) })
	return errors.Join(err, c.unprepareEach(ctx, made.claims))
}

// prepareOne leaves the official defaults out: at this pace they would only show the rate limit.
func (b *bench) prepareOne(ctx context.Context) error {
	var floor figures.Series
	var took results
	get := func() error {
		claims, err := b.allocate(ctx, b.drivers[ours], b.drivers[ours].devices[0])
		if err != nil {
			return err
		}
		time.Sleep(settle)
		return floor.Time(func() error { return b.drivers[ours].get(ctx, claims[0]) })
	}
	if err := interleave(ctx, 200, append(b.trials(func(c *contender) error {
		return b.timePrepare(ctx, c, &took[c.place], wish{devices: c.devices[len(took[c.place])%len(c.devices):][:1]})
	}, official), get)...); err != nil {
		return err
	}
	figures.Heading("Prepare one claim")
	figures.Row("floor: one GET of a claim", floor, "ms")
	took.print("ms")
	figures.AtMost("gpugraft / official, rate limit raised", took[ours], took[raised], 0.6)
	return nil
}

func (b *bench) prepareEight(ctx context.Context) error {
	var took results
	if err := interleave(ctx, 7, b.trials(func(c *contender) error {
		if c.place == official {
			time.Sleep(refill)
		}
		return b.timePrepare(ctx, c, &took[c.place], wish{devices: c.devices[:8]})
	}, nobody)...); err != nil {
		return err
	}
	figures.Heading("Prepare 8 claims at once, until all are done")
	took.print("ms")
	figures.AtLeast("official / gpugraft", took[official], took[ours], 50)
	return nil
}

// timeInTurn adds to rates how many new claims a second go through step.
func (b *bench) timeInTurn(ctx context.Context, c *contender, rates *figures.Series, step func(*resourceapi.ResourceClaim) error) error {
	count, untimed := 100, 0
	if c.place == official {
		count, untimed = 15, 11 // Its burst would count as speed.
	}
	claims, err := b.allocate(ctx, c, slices.Repeat(c.devices[:1], count)...)
	time.Sleep(settle)
	var began time.Time
	for i, claim := range claims {
		if i == untimed {
			began = time.Now()
		}
		err = errors.Join(err, step(claim))
	}
	*rates = append(*rates, float64(count-untimed)/time.Since(began).Seconds())
	return err
}

func (b *bench) prepareInTurn(ctx context.Context) error {
	var floor figures.Series
	var rates results
	get := func() error {
		return b.timeInTurn(ctx, b.drivers[ours], &floor, func(claim *resourceapi.ResourceClaim) error { return b.drivers[ours].get(ctx, claim) })
	}
	if err := interleave(ctx, 9, append(b.trials(func(c *contender) error {
		return b.timeInTurn(ctx, c, &rates[c.place], func(claim *resourceapi.ResourceClaim) error {
			_, err := c.Prepare(ctx, claim)
			return errors.Join(err, c.Unprepare(ctx, claim))
		})
	}, nobody), get)...); err != nil {
		return err
	}
	figures.Heading("Prepare and unprepare, one claim after another")
	figures.Row("floor: only the GETs", floor, "a second")
	rates.print("a second")
	figures.AtLeast("gpugraft / official, rate limit raised", rates[ours], rates[raised], 3)
	return nil
}
