package figures

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestQuantilesInterpolateAndLeaveTheRoundsInOrder(t *testing.T) {
	s := Series{40, 10, 30, 20}
	assert.Equal(t, 25.0, s.Median())
	assert.Equal(t, 17.5, s.Quantile(0.25))
	assert.Equal(t, 40.0, s.Quantile(1))
	assert.Equal(t, Series{39, 8, 27, 16}, s.Minus(Series{1, 2, 3, 4}))
}
