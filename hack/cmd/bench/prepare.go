package main

import (
	"context"
	"errors"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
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
		return floor.Time(func() error {
			_, err := b.ResourceV1().ResourceClaims(hollow.Namespace).Get(ctx, claims[0].Name, metav1.GetOptions{})
			return err
		})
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

func (b *bench) prepareInTurn(ctx context.Context) error {
	var rates results
	if err := interleave(ctx, 5, b.trials(func(c *contender) error {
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
			_, prepareErr := c.Prepare(ctx, claim)
			err = errors.Join(err, prepareErr, c.Unprepare(ctx, claim))
		}
		rates[c.place] = append(rates[c.place], float64(count-untimed)/time.Since(began).Seconds())
		return err
	}, nobody)...); err != nil {
		return err
	}
	figures.Heading("Prepare and unprepare, one claim after another")
	rates.print("a second")
	figures.AtLeast("gpugraft / official, rate limit raised", rates[ours], rates[raised], 3)
	return nil
}
