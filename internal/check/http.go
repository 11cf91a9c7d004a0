package check

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// askHTTP posts the subject, since a URL has no room for thousands of nodes.
func (c Checker) askHTTP(ctx context.Context, check config.HTTPCheck, subject placeholder.Subject) error {
	target, client, err := c.connect(check.URL, subject)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target.String(), bytes.NewReader(patch.JSON(subject)))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	reply, err := client.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	switch {
	case reply.StatusCode/100 == 2:
		return nil
	case reply.StatusCode == http.StatusPreconditionFailed:
		const shown = 1 << 10
		why, _ := io.ReadAll(io.LimitReader(reply.Body, shown)) // the status has decided
		return failure(cmp.Or(view.Line(string(why)), "the server answers 412"))
	// No other body is shown, or the ConfigMap could be used to read any page that the controller can reach.
	default:
		return fmt.Errorf("the server answers the POST with %d %s", reply.StatusCode, http.StatusText(reply.StatusCode))
	}
}
