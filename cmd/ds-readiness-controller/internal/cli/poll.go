package cli

import (
	"cmp"
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// pollUntil asks until done reports true. A failed read does not end the wait, since the
// apiserver may be restarting. If the last read failed, its error is that of the timeout.
func pollUntil(ctx context.Context, timeout time.Duration, done func(context.Context) (bool, error)) error {
	var lastRead error
	err := wait.PollUntilContextTimeout(ctx, pollInterval, timeout, true, func(ctx context.Context) (bool, error) {
		isDone, err := done(ctx)
		if ctx.Err() == nil {
			lastRead = err
		}
		return err == nil && isDone, nil
	})
	if err != nil {
		return cmp.Or(lastRead, err)
	}
	return nil
}
