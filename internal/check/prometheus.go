package check

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/api"
	prometheus "github.com/prometheus/client_golang/api/prometheus/v1"
	"github.com/prometheus/common/model"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

func (c Checker) askPrometheus(ctx context.Context, check config.PrometheusCheck, subject placeholder.Subject) error {
	target, httpClient, err := c.connect(check.URL, subject)
	if err != nil {
		return err
	}
	client, err := api.NewClient(api.Config{Address: target.String(), Client: httpClient})
	if err != nil {
		return err
	}
	server := prometheus.NewAPI(client)
	switch series, err := query(ctx, server, check.Query, subject); {
	case err != nil:
		return err
	case len(series) > 0:
		first := slices.MinFunc(series, func(a, b *model.Sample) int { return strings.Compare(a.Metric.String(), b.Metric.String()) })
		return failure(fmt.Sprintf("the query returns %d series, such as %s with the value %.3g", len(series), first.Metric, float64(first.Value)))
	case check.Expect == "":
		return nil
	}
	series, err := query(ctx, server, check.Expect, subject)
	switch {
	case err != nil:
		return fmt.Errorf("expect: %w", err)
	// The new pods may not have been scraped yet, so this is no failure.
	case len(series) == 0:
		return errors.New("expect returns no series")
	default:
		return nil
	}
}

// query returns the series that have a value. It fails where having none would not show that there are none.
func query(ctx context.Context, server prometheus.API, text string, subject placeholder.Subject) (model.Vector, error) {
	text, mistake := subject.Query(text)
	if mistake != nil {
		return nil, mistake
	}
	// With no time, the server goes by its own clock.
	value, warnings, err := server.Query(ctx, text, time.Time{})
	// This error quotes the reply. As for an HTTP check, no page is shown.
	if reply, is := errors.AsType[*prometheus.Error](err); is && reply.Type == prometheus.ErrBadResponse {
		return nil, errors.New("the reply is not that of a Prometheus server; check the URL")
	}
	if err != nil {
		return nil, err
	}
	all, isVector := value.(model.Vector)
	series := slices.DeleteFunc(slices.Clone(all), func(s *model.Sample) bool { return s == nil || math.IsNaN(float64(s.Value)) })
	// Some versions put hints on the query's style among the warnings. Others say that data is missing.
	warnings = slices.DeleteFunc(warnings, func(warning string) bool { return strings.HasPrefix(warning, "PromQL info") })
	switch {
	case !isVector:
		return nil, errors.New("the reply is no instant vector")
	case len(series) > 0:
		return series, nil
	case len(all) > 0:
		return nil, errors.New("the query returns only NaN")
	case len(warnings) > 0:
		return nil, fmt.Errorf("the result may be incomplete: %s", warnings[0])
	default:
		return nil, nil
	}
}
