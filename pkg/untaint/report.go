package untaint

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// Report is the controller's own account of the gate. It is stored for the subcommands, so
// that they say what the events and the metrics say, whatever their user is allowed to read.
type Report struct {
	// Gated and Outages are sorted, the longest first. The last are left out if the state has no room.
	Gated   []Gated  `json:"gated,omitempty"`
	Outages []Outage `json:"outages,omitempty"`
	// Unreadable names the permission that the controller lacks for a DaemonSet.
	Unreadable map[config.Key]string `json:"unreadable,omitempty"`
}

// Gated is the decision on one node.
type Gated struct {
	Node string    `json:"node"`
	UID  types.UID `json:"uid,omitempty"`
	Decision
}

// ReadReport returns the report in the state's ConfigMap. It is empty if there is none that can be read.
func ReadReport(stored *corev1.ConfigMap) Report {
	var r Report
	if json.Unmarshal(state.Report(stored), &r) != nil {
		return Report{}
	}
	return r
}

func (c *Controller) report() Report {
	r := Report{Gated: c.opener.decisions(), Outages: c.regater.outages(), Unreadable: map[config.Key]string{}}
	slices.SortFunc(r.Gated, func(a, b Gated) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Node, b.Node)) })
	slices.SortFunc(r.Outages, func(a, b Outage) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Node, b.Node)) })
	if current := c.scope.State.Get(); current.Accepted != nil {
		for _, required := range Awaited(current) {
			if denial := denialOf(c.scope.sight(required)); denial != "" {
				r.Unreadable[required.Key] = denial
			}
		}
	}
	return r
}

// Publish keeps the stored report up to date until ctx ends.
func (c *Controller) Publish(ctx context.Context) {
	// settle lets the nodes that change together be written together, and most that are about to open not at all.
	const settle = 100 * time.Millisecond
	var told map[config.Key]string
	c.scope.reportChanged()
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.scope.changed:
		}
		backoff.Sleep(ctx, settle)
		r := c.report()
		for key, denial := range r.Unreadable {
			// The owner of one of our own DaemonSets says so itself.
			if _, ours := c.scope.State.Get().Input().Find(key); !ours && told[key] != denial {
				klog.FromContext(ctx).Error(errors.New(denial), "The gate cannot read a DaemonSet that it waits for", "daemonSet", key.String())
			}
		}
		told = r.Unreadable
		written, err := c.store(ctx, r)
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot store the gate's report; will try again")
			c.scope.reportChanged()
		}
		// A large report, or a large state, is written less often.
		if written > 0 || err != nil {
			const bytesPerSecond, nodesPerSecond = 100 << 10, 500
			backoff.Sleep(ctx, time.Second*time.Duration(max(1, written/bytesPerSecond, (len(r.Gated)+len(r.Outages))/nodesPerSecond)))
		}
	}
}

func (c *Controller) store(ctx context.Context, r Report) (written int, err error) {
	for {
		var text []byte
		if len(r.Gated)+len(r.Outages)+len(r.Unreadable) > 0 {
			text = patch.JSON(r)
		}
		written, err = c.scope.State.Publish(ctx, text)
		if !errors.Is(err, state.ErrTooLarge) || len(r.Gated)+len(r.Outages) == 0 {
			return written, err
		}
		r.Gated, r.Outages = r.Gated[:len(r.Gated)/2], r.Outages[:len(r.Outages)/2]
	}
}
